"""Habits of particular stores, as their SDKs and users describe them."""

import gzip

import pytest

import torchbucket as tb
from support import config_for, logged, random_bytes, read, tree_of, wait_until, write
from torchbucket.storage import connect, run
from torchbucket.testing import Fault


def listed(store):
    return sorted(info for page in store.scan("") for info in page)


@pytest.mark.parametrize("quirk", ["unlisted_etags", "no_etags"])
def test_without_listed_etags_a_change_is_still_noticed(server, config, tmp_path, quirk):
    files = {"a": b"1", "b": b"22", "c": b"333"}
    server.put(files)
    server.configure(quirks=[quirk])
    store, _ = connect("s3://bucket", config)
    infos = listed(store)
    assert infos == [run(store.head, key) for key in files]
    assert tb.copy("s3://bucket", tmp_path, config=config).files == 3
    assert tb.copy("s3://bucket", tmp_path, config=config).files == 0

    wait_until(lambda: server.put({"b": b"xx"}) or run(store.head, "b") != infos[1])
    with pytest.raises(tb.ChangedError):
        run(store.read, infos[1], 0, 2)
    assert tb.copy("s3://bucket", tmp_path, config=config).files == 1
    assert tree_of(tmp_path) == files | {"b": b"xx"}
    tb.copy("s3://bucket/a", "s3://bucket/d", config=config)
    assert server.get("d") == b"1"


@pytest.mark.parametrize("recursive", [True, False])
def test_an_escaped_continuation_token(server, config, recursive):
    keys = [f"{number:02}{end}" for number in range(12) for end in ("??", "/k")]
    server.put(dict.fromkeys(keys, b""))
    server.configure(quirks=["encoded_token"], page_size=3)
    pages = connect("s3://bucket", config)[0].scan("", recursive=recursive)
    names = sorted(name for page in pages for name in page.keys + page.folders)
    assert names == sorted(key if recursive else key.removesuffix("k") for key in keys)


def test_a_quiet_delete_without_a_body(server, config):
    server.put({"a": b"", "b": b""})
    server.configure(quirks=["empty_quiet_delete"])
    run(connect("s3://bucket", config)[0].delete_many, ["a", "b"])
    assert (server.keys(), len(server.take_log())) == ([], 1)


def test_without_batches_deletes_run_side_by_side(server, config):
    keys = [f"k{number}" for number in range(100)]
    server.put(dict.fromkeys(keys, b""))
    server.configure(quirks=["no_batch_delete"], latency_s=0.05)
    store, _ = connect("s3://bucket", config)
    server.inject(Fault("refuse", "delete", key="k7", code="AccessDenied"))
    with pytest.raises(tb.AccessError, match="k7"):
        run(store.delete_many, keys)
    run(store.delete_many, keys)
    assert server.keys() == []
    assert max(request.concurrent for request in logged(server, "delete")) > 1


@pytest.mark.parametrize("size", [100, 1_500_000])
@pytest.mark.parametrize("quirk", ["unpacks_gzip", "packs_replies"])
def test_an_object_is_read_as_it_is_stored(server, config, quirk, size):
    stored = data = random_bytes(size) + bytes(size)
    if quirk == "unpacks_gzip":
        stored = gzip.compress(data, 1)
    server.put({"k": stored}, headers={"content-encoding": "gzip"} if stored is not data else {})
    server.configure(quirks=[quirk])
    store, key = connect("s3://bucket/k", config)
    (info,) = listed(store)
    assert run(store.read, info, 10, 50) == stored[10:50]
    assert run(store.read, info, 0, info.size) == stored
    assert run(store.get, key, 4 * size) == (info, stored)
    assert read("s3://bucket/k", config) == stored


@pytest.mark.parametrize("key", ["v1", "V1", "a/../b", "./a"])
def test_keys_that_bos_would_take_for_something_else(server, key):
    config = config_for(server, endpoint=f"http://localhost:{server.port}", addressing="virtual")
    store, _ = connect("bos://bucket", config)
    with pytest.raises(tb.ConfigError, match="cannot be an object"):
        write(f"bos://bucket/{key}", b"data", config)
    with pytest.raises(tb.ConfigError, match="cannot be an object"):
        run(store.delete, key + "/")
    with pytest.raises(tb.NotFoundError, match="cannot be an object"):
        read(f"bos://bucket/{key}", config)
    assert server.take_log() == []


def test_a_bos_folder_may_be_called_v1(server, tmp_path):
    server.put({"v1/a": b"1"})
    config = config_for(server, endpoint=f"http://localhost:{server.port}", addressing="virtual")
    tb.copy("bos://bucket/v1", tmp_path, config=config)
    assert tree_of(tmp_path) == {"a": b"1"}
