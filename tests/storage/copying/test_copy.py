import errno
import os
import signal

import pytest

import torchbucket as tb
from support import (
    MIB,
    config_for,
    make_tree,
    objects_under,
    random_bytes,
    script,
    started,
    tree_of,
    wait_until,
)
from torchbucket.testing import Fault, Server

LARGE = random_bytes(17 * MIB)
SMALL = {"a.txt": b"one", "empty": b"", ".metadata": b"kept", "深/层 +%/b.JPG": b"two"}
TREE = SMALL | {"big/large.bin": LARGE}
MOVES = {"get", "put", "put_part", "copy", "copy_part"}


def counts(result):
    return result.files, result.unchanged


def operations(server):
    return {request.operation for request in server.take_log()}


def test_there_and_back_and_never_twice(backend, tmp_path):
    make_tree(tmp_path / "in", TREE)
    make_tree(tmp_path / "in_old", {"other": b"no"})
    first, second = backend.root + "first", backend.root + "second/"
    for src, dst in [(tmp_path / "in", first), (first + "/", second), (second, tmp_path / "out")]:
        result = tb.copy(src, dst, config=backend.config)
        assert (result.files, result.bytes) == (5, sum(map(len, TREE.values())))
        assert counts(tb.copy(src, dst, config=backend.config)) == (0, 5)
        assert counts(tb.copy(dst, src, config=backend.config)) == (0, 5)
    assert tree_of(tmp_path / "out") == TREE

    edited = TREE | {"a.txt": b"ONE", "big/large.bin": LARGE[::-1]}
    for name in ("a.txt", "big/large.bin"):
        before = (path := tmp_path / "in" / name).stat()
        path.write_bytes(edited[name])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # not even its time changes
    for src, dst in [(tmp_path / "in", first), (first, second), (second, tmp_path / "out")]:
        assert counts(tb.copy(src, dst, config=backend.config)) == (2, 3)
    (tmp_path / "out/a.txt").write_bytes(b"eno")
    assert counts(tb.copy(second, tmp_path / "out", config=backend.config)) == (1, 4)
    assert tree_of(tmp_path / "out") == edited


@pytest.mark.parametrize("most_known", [250_000, 1])
def test_a_second_run_moves_no_bytes(server, config, tmp_path, monkeypatch, most_known):
    monkeypatch.setattr("torchbucket.storage.copying._transfer._MOST_KEYS_KNOWN", most_known)
    server.put({"d/a.txt": b"one"})  # by another tool
    assert counts(tb.copy(make_tree(tmp_path / "in", TREE), "s3://bucket/d", config=config)) == (
        4,
        1,
    )
    tb.copy("s3://bucket/d", tmp_path / "out", config=config)
    server.take_log()
    tb.copy(tmp_path / "in", "s3://bucket/d", config=config)
    tb.copy("s3://bucket/d", tmp_path / "out", config=config)
    assert not operations(server) & MOVES


def test_within_a_store_nothing_is_downloaded_and_between_two_all_is(server, config):
    server.put({f"d/{name}": data for name, data in TREE.items()})
    server.put({}, bucket="other")
    tb.copy("bos://bucket/d", "bos://other", config=config)
    assert operations(server) & MOVES == {"copy"}
    assert server.keys(bucket="other") == sorted(TREE)
    with Server() as second:
        options = {"src_config": config, "dst_config": config_for(second)}
        assert counts(tb.copy("bos://bucket/d", "s3://bucket/d", **options)) == (5, 0)
        assert counts(tb.copy("bos://bucket/d", "s3://bucket/d", **options)) == (0, 5)
        assert objects_under(second, "d/") == TREE


@pytest.mark.parametrize(
    ("dst", "expected"), [("new", "new"), ("new/", "new/a"), ("there", "there/a"), ("", "a")]
)
@pytest.mark.parametrize("slash", ["", "/"])
def test_one_file(backend, tmp_path, dst, expected, slash):
    tb.copy(make_tree(tmp_path / "in", {"there/x": b"x"}), backend.root, config=backend.config)
    make_tree(tmp_path, {"a": b"A"})
    tb.copy(f"{tmp_path}/a{slash}", backend.root + dst, config=backend.config)
    tb.copy(backend.root + expected + slash, tmp_path / "back", config=backend.config)
    assert (tmp_path / "back").read_bytes() == b"A"


def test_patterns_and_a_dry_run(server, config, tmp_path):
    server.put({f"d/{name}": data for name, data in SMALL.items()} | {"d/folder/": b""})
    options = {"include": ["*.jpg", "*.txt"], "exclude": "a.*", "config": config}
    result = tb.copy("s3://bucket/d", tmp_path / "out", dry_run=True, **options)
    assert result.planned == [("s3://bucket/d/深/层 +%/b.JPG", f"{tmp_path}/out/深/层 +%/b.JPG")]
    assert not (tmp_path / "out").exists()
    tb.copy("s3://bucket/d", tmp_path / "out", **options)
    assert list(tree_of(tmp_path / "out")) == ["深/层 +%/b.JPG"]
    tb.copy("s3://bucket/d", tmp_path / "out", config=config)
    assert (tmp_path / "out/folder").is_dir()


def test_every_failure_is_reported_and_the_rest_is_copied(server, config, tmp_path):
    bad = ["../up", "x/../../up", "link/in", "both", "twin//a", "folder/", "long" * 99]
    good = ["/lead", "double//slash", "twin/a", "last"]
    server.put({f"d/{name}": b"data" for name in bad + good})
    make_tree(out := tmp_path / "a/out", {"both/inner": b"mine"})
    (tmp_path / "outside").mkdir()
    (out / "link").symlink_to(tmp_path / "outside")
    (out / "last").symlink_to(tmp_path / "outside/last")
    with pytest.raises(tb.CopyError, match="7 of the files") as caught:
        tb.copy("s3://bucket/d", out, config=config)
    reasons = {uri[14:]: str(error) for uri, error in caught.value.failures.items()}
    assert sorted(reasons) == sorted(bad)
    assert "outside the destination" in reasons["../up"]
    assert "both a file and a folder" in reasons["both"]
    names = ["both/inner", "double/slash", "last", "lead", "twin/a"]
    assert sorted(tree_of(tmp_path)) == [f"a/out/{name}" for name in names]


def test_a_file_and_a_folder_of_one_name(server, config, tmp_path):
    server.put({"d/x": b"1", "d/x/y/z": b"2"})
    with pytest.raises(
        tb.CopyError, match=f"{tmp_path}/x would have to be both a file and a folder"
    ):
        tb.copy("s3://bucket/d", tmp_path, config=config)


@pytest.mark.parametrize(
    ("number", "words"), [(errno.ENOSPC, "The disk is full"), (errno.EDQUOT, "quota is used up")]
)
def test_a_full_disk(server, config, tmp_path, monkeypatch, number, words):
    server.put({f"d/{number:04}": b"new" for number in range(2000)} | {"d/0": LARGE})
    make_tree(tmp_path, {"0000": b"older"})

    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(tb.CopyError, match="stopped early, since the disk is full") as caught:
        tb.copy("s3://bucket/d", tmp_path, config=config)
    assert len(caught.value.failures) < 1000
    _, cause, advice = str(caught.value).splitlines()
    assert words in cause
    assert advice.startswith("Once there is space")
    assert tree_of(tmp_path) == {"0000": b"older"}


def test_running_it_again_is_advised_only_where_it_can_help(server, tmp_path):
    def advice(*faults):
        server.inject(*faults)
        with pytest.raises(tb.CopyError) as caught:
            tb.copy("s3://bucket/d", tmp_path, config=config_for(server, max_attempts=1))
        return str(caught.value).splitlines()[-1]

    server.put({"d/away": b"1", "d/denied": b"2"})
    away = Fault("error", "get", key="away", times=None)
    denied = Fault("refuse", "get", key="denied", code="AccessDenied", times=None)
    assert advice(away, denied) == "Run it again to go on, but 1 will fail again as things are"
    assert advice(away) == "Run it again to go on"
    server.put({"d/denied": b"3"})
    assert "again" not in advice(denied)


@pytest.mark.parametrize("target", ["s3://bucket/e", "bos://bucket/e"], ids=["within", "between"])
def test_a_copy_keeps_the_content_type_and_metadata(server, config, monkeypatch, target):
    monkeypatch.setattr("torchbucket.storage.copying._transfer._SERVER_PART", 9 * MIB)
    headers = {"content-type": "text/csv", "content-encoding": "gzip", "meta-owner": "a  b"}
    server.put({"d/small": b"1", "d/large": LARGE}, headers=headers)
    tb.copy("s3://bucket/d", target, config=config)
    for name in ("small", "large"):
        assert server.headers(f"e/{name}").items() >= headers.items()


def test_a_failed_upload_leaves_the_old_object_and_no_parts(server, tmp_path):
    server.put({"d/big/large.bin": b"old"})
    server.inject(Fault("error", "put_part", after=1, times=None))
    with pytest.raises(tb.CopyError, match="1 of the files"):
        tb.copy(
            make_tree(tmp_path, TREE), "s3://bucket/d", config=config_for(server, max_attempts=2)
        )
    assert (server.get("d/big/large.bin"), server.uploads()) == (b"old", [])


def test_through_a_bad_network(server, config, tmp_path):
    files = {f"{number}": random_bytes(5000, number) for number in range(300)} | TREE
    kinds = ["throttle", "error", "reset", "cut", "corrupt"]
    server.inject(*(Fault(k, times=None, probability=0.04, seed=n) for n, k in enumerate(kinds)))
    tb.copy(make_tree(tmp_path / "in", files), "bos://bucket/d", config=config)
    tb.copy("bos://bucket/d", tmp_path / "out", config=config)
    assert tree_of(tmp_path / "out") == files


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_running_it_again_finishes_an_interrupted_copy(server, config, tmp_path, number):
    server.put({f"d/{name}": data for name, data in TREE.items()})
    server.inject(Fault("stall", "get", key="large", after=1, times=None))
    command = script(f"import torchbucket as tb; tb.copy('s3://bucket/d', '{tmp_path}')")
    with started(command, server) as process:
        wait_until(lambda: all((tmp_path / name).exists() for name in SMALL))
        wait_until(lambda: any(tmp_path.glob("big/*")))
        process.send_signal(number)
        process.wait(30)
    assert len(tree_of(tmp_path)) == 4 + (number == signal.SIGKILL)
    assert not (tmp_path / "big/large.bin").exists()
    server.inject()
    assert counts(tb.copy("s3://bucket/d", tmp_path, config=config)) == (1, 4)
    assert tree_of(tmp_path) == TREE


def test_into_itself_and_from_nowhere(backend, tmp_path):
    root, config = backend.root, backend.config
    tb.copy(make_tree(tmp_path, {"a": b"1"}), root, config=config)
    for expected in [(1, 0), (0, 1)]:
        assert counts(tb.copy(root, root + "backup", config=config)) == expected
    for name in ("", "a"):
        with pytest.raises(tb.ConfigError, match="onto itself"):
            tb.copy(root + name, root, config=config)
    with pytest.raises(tb.NotFoundError, match="no file or folder"):
        tb.copy(root + "back", tmp_path / "out", config=config)


def test_version_1_of_the_stamp(server, config, tmp_path):
    server.put({"a": b"one"})
    tb.copy("s3://bucket/a", tmp_path, config=config)
    assert (tmp_path / "a").stat().st_mtime_ns % 10**9 == 362567540
    with Server() as second:
        tb.copy("s3://bucket/a", "s3://bucket/", src_config=config, dst_config=config_for(second))
        origin = second.take_log()[-1].headers["x-amz-meta-torchbucket-origin"]
    assert origin.startswith("78de014849718574-")
