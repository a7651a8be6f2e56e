"""The loopback server, proved with clients that we did not write."""

import base64
import hashlib
import io
import time
from unittest.mock import Mock

import pytest
from baidubce.auth.bce_credentials import BceCredentials
from baidubce.bce_client_configuration import BceClientConfiguration
from baidubce.exception import BceHttpClientError
from baidubce.retry.retry_policy import NoRetryPolicy
from baidubce.services.bos.bos_client import BosClient
from botocore.exceptions import ClientError, IncompleteReadError, ResponseStreamingError

from support import KEYS, MIB, boto3_client, random_bytes
from torchbucket.testing import Fault, Server

KEY = "数据 a+b%/[1]#?&.bin"
LARGE = random_bytes(11 * MIB)
WRONG_MD5 = base64.b64encode(hashlib.md5(b"other").digest()).decode()


def bos_client(server, secret=KEYS.secret_access_key):
    credentials = BceCredentials(KEYS.access_key_id, secret)
    return BosClient(
        BceClientConfiguration(credentials, server.endpoint, retry_policy=NoRetryPolicy())
    )


def bos_refusal(call, *arguments, **options):
    with pytest.raises(BceHttpClientError) as caught:
        call(*arguments, **options)
    return caught.value.last_error.code


def s3_refusal(call, **options):
    with pytest.raises(ClientError) as caught:
        call(Bucket="bucket", **options)
    return caught.value.response["Error"]["Code"]


def s3_upload(client, sizes):
    where = {
        "Key": "k",
        "UploadId": client.create_multipart_upload(Bucket="bucket", Key="k")["UploadId"],
    }
    parts = []
    for number, size in enumerate(sizes, start=1):
        sent = client.upload_part(Bucket="bucket", PartNumber=number, Body=LARGE[:size], **where)
        parts.append({"PartNumber": number, "ETag": sent["ETag"]})
    return {**where, "MultipartUpload": {"Parts": parts}}


def test_bos_sdk(server):
    client = bos_client(server)
    server.configure(page_size=2)
    client.put_object_from_string("bucket", KEY, b"0123456789")
    assert client.get_object_as_string("bucket", KEY, range=[2, 4]) == b"234"
    assert client.get_object_meta_data("bucket", KEY).metadata.content_length == "10"
    for name in "abc":
        client.copy_object("bucket", KEY, "bucket", f"copy/{name}")
    listed = [row.key for row in client.list_all_objects("bucket")]
    assert listed == ["copy/a", "copy/b", "copy/c", KEY]
    assert client.list_objects("bucket", delimiter="/").common_prefixes[0].prefix == "copy/"
    client.delete_multiple_objects("bucket", listed[:3])
    client.delete_object("bucket", KEY)

    upload_id = client.initiate_multipart_upload("bucket", "large").upload_id
    assert [row.key for row in client.list_all_multipart_uploads("bucket")] == ["large"]
    parts = []
    for number, part in enumerate([LARGE[: 6 * MIB], LARGE[6 * MIB :]], start=1):
        sent = client.upload_part("bucket", "large", upload_id, number, len(part), io.BytesIO(part))
        parts.append({"partNumber": number, "eTag": sent.metadata.etag})
    client.complete_multipart_upload("bucket", "large", upload_id, parts)
    assert client.get_object_as_string("bucket", "large") == LARGE
    assert server.keys() == ["large"]


def test_bos_refusals(server):
    client = bos_client(server)
    wrong = bos_client(server, "wrong")
    assert bos_refusal(wrong.list_objects, "bucket") == "SignatureDoesNotMatch"
    assert bos_refusal(client.delete_object, "bucket", "k") == "NoSuchKey"
    assert (
        bos_refusal(client.put_object, "bucket", "k", io.BytesIO(b"a"), 1, WRONG_MD5) == "BadDigest"
    )
    server.configure(clock_offset_s=3600)
    assert bos_refusal(client.list_objects, "bucket") == "RequestExpired"


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "aws-chunked over TLS"])
def test_boto3(certificates, secure):
    with Server(certificate=certificates[1] if secure else None, page_size=2) as server:
        client = boto3_client(server.endpoint, verify=str(certificates[0]))
        client.upload_fileobj(io.BytesIO(LARGE), "bucket", KEY)
        assert server.get(KEY) == LARGE
        assert (
            client.get_object(Bucket="bucket", Key=KEY, Range="bytes=-3")["Body"].read()
            == LARGE[-3:]
        )
        for name in "abc":
            client.copy({"Bucket": "bucket", "Key": KEY}, "bucket", f"copy/{name}")
        assert server.get("copy/c") == LARGE
        for operation in ("list_objects", "list_objects_v2"):
            pages = client.get_paginator(operation).paginate(Bucket="bucket")
            listed = [row["Key"] for page in pages for row in page["Contents"]]
            assert listed == ["copy/a", "copy/b", "copy/c", KEY]
        client.delete_objects(Bucket="bucket", Delete={"Objects": [{"Key": k} for k in listed]})
        assert server.keys() == []


def test_s3_refusals(server):
    client = boto3_client(server.endpoint, request_checksum_calculation="when_required")
    wrong = boto3_client(server.endpoint, secret="wrong")
    assert s3_refusal(wrong.list_objects) == "SignatureDoesNotMatch"
    assert s3_refusal(client.put_object, Key="k", Body=b"a", ContentMD5=WRONG_MD5) == "BadDigest"
    assert (
        s3_refusal(client.put_object, Key="k", Body=b"a", ChecksumCRC32="AAAAAA==") == "BadDigest"
    )
    complete = client.complete_multipart_upload
    assert s3_refusal(complete, **s3_upload(client, [MIB, MIB])) == "EntityTooSmall"
    unequal = s3_upload(client, [5 * MIB, 6 * MIB])
    server.configure(quirks=["equal_parts"])
    assert s3_refusal(complete, **unequal) == "InvalidPart"
    server.configure(quirks=[])
    complete(Bucket="bucket", **unequal)
    assert s3_refusal(complete, **unequal) == "NoSuchUpload"
    assert s3_refusal(client.get_object, Key="k", IfMatch='"other"') == "PreconditionFailed"
    assert s3_refusal(client.get_object, Key="k", Range="bytes=99999999-") == "InvalidRange"


def test_quirks(server):
    client = boto3_client(server.endpoint)
    server.put({"a": b"0123", "b": b"", "c": b""})
    server.configure(page_size=1, quirks=["v1_listing_only", "ignore_range_past_end", "md5_only"])
    assert client.list_objects_v2(Bucket="bucket", StartAfter="a")["Contents"][0]["Key"] == "a"
    assert client.get_object(Bucket="bucket", Key="a", Range="bytes=2-9")["Body"].read() == b"0123"
    assert s3_refusal(client.delete_objects, Delete={"Objects": [{"Key": "a"}]}) == "InvalidRequest"
    server.configure(quirks=["v2_without_token", "encoded_marker_sticks"])
    assert "NextContinuationToken" not in client.list_objects_v2(Bucket="bucket")
    assert client.list_objects(Bucket="bucket", Marker="a")["Contents"][0]["Key"] == "a"
    server.configure(quirks=["virtual_host_only"])
    assert s3_refusal(client.list_objects) == "VirtualHostDomainRequired"


def test_faults_latency_and_rate(server):
    client = boto3_client(server.endpoint)
    server.put({"k": LARGE[:MIB]})
    server.inject(Fault("throttle", "get"), Fault("cut", "get"))
    assert s3_refusal(client.get_object, Key="k") == "SlowDown"
    with pytest.raises((IncompleteReadError, ResponseStreamingError)):
        client.get_object(Bucket="bucket", Key="k")["Body"].read()
    server.configure(latency_s=0.1, bytes_per_s=10 * MIB)
    start = time.monotonic()
    assert client.get_object(Bucket="bucket", Key="k")["Body"].read() == LARGE[:MIB]
    assert time.monotonic() - start > 0.19  # a floor, which no slow machine can break


def test_unknown_settings_are_refused():
    with pytest.raises(ValueError, match="unknown quirk"):
        Server(quirks=["none such"])
    with pytest.raises(ValueError, match="unknown fault"):
        Fault("explode")


def test_a_start_that_fails_leaves_no_process(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", start := Mock())
    monkeypatch.setattr(Server, "_ask", Mock(side_effect=TypeError("an object is not bytes")))
    with pytest.raises(TypeError, match="not bytes"):
        Server(objects={"key": "text"})
    start.return_value.kill.assert_called_once()
