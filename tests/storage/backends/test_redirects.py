"""A redirect is followed, but keys and data stay with the store, and TLS stays on."""

import pytest

import torchbucket as tb
from support import MIB, config_for, read, write
from torchbucket.storage import connect
from torchbucket.storage.backends._dialect import Call
from torchbucket.storage.backends._endpoint import resolve_endpoint
from torchbucket.storage.backends._redirects import plan_redirect
from torchbucket.testing import Fault, Server


@pytest.fixture
def stranger():
    with Server(public=True) as stranger:
        stranger.put({"k": b"data", "login": b"page"})
        yield stranger


@pytest.mark.parametrize("scheme", ["obs", "bos"])
@pytest.mark.parametrize("status", [301, 307])
def test_within_the_store_a_request_is_signed_again(server, scheme, status):
    config = config_for(server, endpoint=f"http://localhost:{server.port}", addressing="path")
    node = f"bucket.localhost:{server.port}"
    server.inject(Fault("redirect", status=status, location=f"http://{node}/k"))
    write(f"{scheme}://bucket/k", bytes(9 * MIB), config)
    assert server.get("k") == bytes(9 * MIB)
    first, second, *_, last = (request.headers["host"] for request in server.take_log())
    assert (second, last) == (node, node if status == 301 else first)


def test_another_host_gets_a_read_without_keys(server, stranger):
    server.set_credentials("id", "secret", "token")
    config = config_for(server, credentials=tb.Credentials("id", "secret", "token"))
    server.inject(Fault("redirect", location=stranger.endpoint, times=None))
    assert read("obs://bucket/k", config) == b"data"
    assert [page.keys for page in connect("obs://bucket", config)[0].scan("k")] == [["k"]]
    with pytest.raises(tb.StoreError, match=f"{stranger.endpoint}, where neither keys nor data"):
        write("obs://bucket/k", b"private", config)
    stranger.configure(public=False)
    with pytest.raises(tb.AccessError, match=r"without keys.*make it the endpoint"):
        read("obs://bucket/k", config)
    for request in stranger.take_log():
        assert request.operation in ("head", "get", "list")
        assert request.headers.keys() <= {"host", "user-agent", "accept", "if-match", "range"}


def test_what_is_not_followed(tls_server, certificates, server, config, stranger):
    tls_server.inject(Fault("redirect", location=stranger.endpoint, times=None))
    with pytest.raises(tb.StoreError, match="which has no TLS"):
        read("s3://bucket/k", config_for(tls_server, ca_file=certificates[0]))
    for location, reason in [
        (f"{stranger.endpoint}/bucket/login?next=hunter2", "not to the same object"),
        ("file:///hunter2/k", "no address"),
        (server.endpoint, "more than 5 times"),
    ]:
        server.inject(Fault("redirect", location=location, times=None))
        with pytest.raises(tb.StoreError, match=reason) as caught:
            read("s3://bucket/k", config)
        assert "hunter2" not in str(caught.value)
    assert stranger.take_log() == []


@pytest.mark.parametrize(
    ("endpoint", "host", "region"),
    [
        ("obs.cn-north-4.myhuaweicloud.com", "b.obs.cn-east-3.myhuaweicloud.com", "cn-east-3"),
        ("s3.us-east-1.amazonaws.com", "b.s3-us-west-2.amazonaws.com", "us-west-2"),
        ("s3.us-east-1.amazonaws.com", "ec2-1.compute.amazonaws.com", None),
        ("s3.us-east-1.amazonaws.com", "b.obs.cn-east-3.myhuaweicloud.com", None),
        ("one.r2.cloudflarestorage.com", "two.r2.cloudflarestorage.com", None),
        ("store.example", "b.store.example", "us-east-1"),
        ("store.example", "otherstore.example", None),
        ("store.example", "store.example:8443", None),
        ("store.example", "b.obs.cn-east-3.myhuaweicloud.com", None),
    ],
)
def test_which_hosts_are_the_stores_own(endpoint, host, region):
    """Nothing connects."""
    own = resolve_endpoint("s3", "b", tb.StoreConfig(endpoint=endpoint))
    asked, location = f"{own.origin}{own.root}k", f"https://{host}/k"
    moved, unsigned_url = plan_redirect("s3", "b", own, Call("GET", "k"), asked, location)
    assert (None if unsigned_url else moved.region) == region
