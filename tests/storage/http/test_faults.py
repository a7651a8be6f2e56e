"""A store that misbehaves gives the right bytes or a clear error."""

import socket
import threading

import pytest

import torchbucket as tb
from support import MIB, config_for, free_port, logged, random_bytes, read, write
from torchbucket.storage import Future, connect, run, run_all
from torchbucket.storage.io._writer import first_part_mib, part_size
from torchbucket.testing import Fault, Server

DATA = random_bytes(17 * MIB)


@pytest.fixture(params=["bos", "s3"])
def uri(request):
    return f"{request.param}://bucket/k"


@pytest.mark.parametrize("kind", ["throttle", "error", "reset", "cut", "stall", "error_in_200"])
def test_passing_faults_are_retried(server, uri, kind):
    config = config_for(server, stall_timeout_s=0.1)
    operations = ["put", "create_upload", "put_part", "complete_upload", "get", "list"]
    if kind == "error_in_200":
        operations.remove("get")  # where it would be content
    server.inject(*(Fault(kind, operation, times=2) for operation in operations))
    write(uri, b"small", config)
    assert read(uri, config) == b"small"
    write(uri, DATA, config)
    assert read(uri, config) == DATA
    assert [page.keys for page in connect(uri, config)[0].scan("")] == [["k"]]


@pytest.mark.parametrize("pinned", [True, False])
def test_cut_body_goes_on_by_range(server, uri, pinned):
    server.put({"k": DATA[:4000]})
    store, key = connect(uri, config_for(server, max_attempts=2))
    info = run(store.head, key)
    server.inject(Fault("cut", "get", times=3))
    data = run(store.read, info, 0, 4000) if pinned else run(store.get, key, 4000)[1]
    assert data == DATA[:4000]
    ranges = [request.headers.get("range") for request in logged(server, "get")]
    assert ranges == [None, "bytes=2000-3999", "bytes=3000-3999", "bytes=3500-3999"]


def test_ignored_range(server, uri, config):
    server.put({"k": DATA[:1000], "k2": DATA})
    store, _ = connect(uri, config)
    server.inject(Fault("ignore_range", times=None))
    assert run(store.read, run(store.head, "k"), 10, 20) == DATA[10:20]
    into = bytearray(10)
    run(store.read, run(store.head, "k"), 10, 20, memoryview(into))
    assert into == DATA[10:20]
    with pytest.raises(tb.StoreError, match="range that was asked for"):
        read(uri + "2", config)


@pytest.mark.parametrize("checksum", ["md5", "crc32"])
def test_damaged_uploads_are_sent_again(server, uri, checksum):
    server.inject(Fault("corrupt", "put"), Fault("corrupt", "put_part", after=1))
    for data in (b"small", DATA):
        write(uri, data, config_for(server, checksum=checksum))
        assert server.get("k") == data
    assert [request.status for request in server.take_log()].count(400) == 2


def test_lost_reply_to_complete_is_recognised(server, uri, config):
    server.inject(Fault("lost_reply", "complete_upload"))
    write(uri, DATA, config)
    assert server.get("k") == DATA


@pytest.mark.parametrize("others", [0, 1])
def test_lost_reply_to_create_leaks_no_upload_and_spares_others(server, uri, config, others):
    store, key = connect(uri, config)
    write(uri, b"so that there is a used connection", config)
    for _ in range(others):
        run(store.create_upload, key)
    server.inject(Fault("lost_reply", "create_upload"))
    write(uri, bytes(9 * MIB), config)
    assert len(server.uploads()) == 2 * others


def test_a_damaged_list_of_parts_and_an_error_inside_a_head(server, uri, config):
    server.inject(Fault("corrupt", "complete_upload", times=2), Fault("error_in_200", "head"))
    write(uri, DATA, config)
    assert read(uri, config) == DATA


def test_upload_aborted_by_another_is_not_taken_for_complete(server, uri, config):
    write(uri, DATA, config)
    store, key = connect(uri, config)
    upload = run(store.create_upload, key)
    part = run(store.put_part, upload, 1, 0, DATA[::-1])
    run(store.abort_upload, upload)
    with pytest.raises(tb.StoreError, match="NoSuchUpload"):
        run(store.complete_upload, upload, [part])


@pytest.mark.parametrize("operation", ["put_part", "complete_upload"])
def test_failed_upload_is_aborted(server, uri, operation):
    server.put({"k": b"old"})
    server.inject(Fault("error", operation, times=None))
    with pytest.raises(tb.UnavailableError, match=r"bucket/k.*2 attempts.*InternalError"):
        write(uri, DATA, config_for(server, max_attempts=2))
    assert (server.get("k"), server.uploads()) == (b"old", [])


def test_swallowed_write_error_does_not_commit(server, uri):
    server.inject(Fault("error", "create_upload", times=None))
    file = tb.open(uri, "wb", config=config_for(server, max_attempts=1))
    with pytest.raises(tb.UnavailableError):
        file.write(DATA)
    server.inject()
    with pytest.raises(tb.UnavailableError):
        file.close()
    assert server.keys() == []


def test_parts_grow_unless_they_must_be_equal():
    assert sum(part_size(n, 8, equal=False) for n in range(1, 10_001)) > 5 << 40
    assert {part_size(n, 8, equal=True) for n in range(1, 10_001)} == {8 * MIB}


def test_parts_that_must_be_equal_start_large():
    def first_mib(endpoint, hint=None, **settings):
        config = tb.StoreConfig(endpoint=endpoint, **settings)
        return first_part_mib(connect("s3://bucket", config)[0], hint)

    r2 = "account.r2.cloudflarestorage.com"
    assert 10_000 * first_mib(r2) == 625 << 10
    assert 10_000 * first_mib(r2, hint=4 << 40) > 4 << 20
    assert (first_mib(r2, hint=1 << 30), first_mib(r2, part_size_mib=16)) == (8, 16)
    assert first_mib("minio.example") == 8


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "InvalidDigest"),
        (400, "UserNetworkTooSlow"),
        (400, "ThrottlingException"),
        (409, "OperationAborted"),
        (520, ""),
        (522, ""),
        (524, ""),
    ],
)
def test_what_the_vendors_sdks_retry(server, config, status, code):
    server.inject(Fault("refuse", status=status, code=code))
    write("s3://bucket/k", b"data", config)
    assert [request.status for request in server.take_log()] == [status, 200]


@pytest.mark.parametrize("offset_s", [-7200, 7200])
def test_clock_is_corrected(server, uri, config, offset_s):
    server.put({"k": b"data"})
    server.configure(clock_offset_s=offset_s)
    assert read(uri, config) == b"data"
    server.take_log()
    assert read(uri, config) == b"data"
    assert {request.status for request in server.take_log()} == {200}


def test_region_redirect(server, config):
    server.put({"k": b"data"})
    server.configure(region="eu-west-2")
    assert read("s3://bucket/k", config) == b"data"
    assert [request.status for request in server.take_log()] == [301, 200, 200]


def test_throttling_narrows_the_window(server, uri, config):
    server.put({"k": b"data"})
    server.configure(max_concurrent=20, latency_s=0.01)
    store, key = connect(uri, config)
    assert len(list(run_all(Future(store.head, key) for _ in range(1500)))) == 1500
    statuses = [request.status for request in server.take_log()]
    assert len(statuses) < 1500 * 1.5  # a fixed window of 256 would be refused 12 times in 13


def test_wrong_endpoint_and_bucket_are_explained(server, uri, config):
    closed = config_for(server, endpoint=f"http://127.0.0.1:{free_port()}")
    with pytest.raises(tb.UnavailableError, match=r"4 attempts.*Check the endpoint"):
        read(uri, closed)
    with pytest.raises(tb.NotFoundError, match=r"NoSuchBucket.*bucket's name"):
        write(uri.replace("bucket", "other"), b"", config)


def test_an_endpoint_that_never_shakes_hands_is_given_up_early(server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"https://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(tb.UnavailableError, match=r"4 attempts.*no answer"):
            read("s3://bucket/k", config_for(server, endpoint=endpoint, stall_timeout_s=0.1))


def test_store_that_comes_back(uri):
    with Server() as server:
        config = config_for(server)
        write(uri, b"data", config)
    again = []
    restart = threading.Timer(1.0, lambda: again.append(Server(port=server.port)))
    restart.start()
    try:
        write(uri, b"again", config)
        restart.join()
        assert again[0].get("k") == b"again"
    finally:
        restart.join()
        again[0].close()
