import json
from urllib.parse import quote

import pytest
from baidubce.auth import bce_v1_signer
from baidubce.auth.bce_credentials import BceCredentials
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given
from hypothesis import strategies as st

from support import FIXTURES
from torchbucket.storage.backends._signing import bos_signer, encode_query, escape_path, v4_signer

VECTORS = json.loads((FIXTURES / "bos-signing-vectors.json").read_text("utf-8"))["vectors"]

paths = st.text(min_size=1).map(lambda key: f"/bucket/{key}")
queries = st.dictionaries(st.sampled_from(["prefix", "marker", "max-keys", "uploads"]), st.text())
values = st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1).filter(str.strip)
secrets = st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1)


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_bos_vectors(vector):
    given, expected = vector["input"], vector["expected"]
    headers = {name.lower(): value for name, value in given["headers"].items()}
    signed = {name: headers[name] for name in given["signed_headers"]}
    path, query = escape_path(given["path"]), encode_query(given["query"])
    keys = given["access_key_id"], given["secret_access_key"]
    assert "?".join(filter(None, [path, query])) == expected["request_target"]
    assert (
        bos_signer(signed, *keys, given["expires_in"])(given["method"], path, query)
        == expected["authorization"]
    )


@given(paths, queries, values, secrets)
def test_bos_matches_the_sdk(path, query, value, secret):
    headers = {"host": "h:1", "x-bce-date": "2025-03-04T05:06:07Z", "x-bce-meta-a": value}
    expected = bce_v1_signer.sign(
        BceCredentials("id", secret),
        b"GET",
        quote(path).encode(),
        {name.encode(): value.encode() for name, value in headers.items()},
        {name.encode(): value.encode() for name, value in query.items()},
        timestamp=1741064767,
        headers_to_sign=sorted(name.encode() for name in headers),
    )
    ours = bos_signer(headers, "id", secret)("GET", escape_path(path), encode_query(query))
    assert ours == expected.decode()


@given(paths, queries, values, secrets)
def test_v4_matches_botocore(path, query, value, secret):
    request = AWSRequest("GET", f"http://h:1{quote(path)}", {"x-amz-meta-a": value}, params=query)
    S3SigV4Auth(Credentials("id", secret, "token"), "s3", "eu-west-1").add_auth(request)
    headers = {"host": "h:1"} | {name.lower(): value for name, value in request.headers.items()}
    expected = headers.pop("authorization")
    ours = v4_signer(headers, "id", secret, "eu-west-1")(
        "GET", escape_path(path), encode_query(query)
    )
    assert ours == expected
