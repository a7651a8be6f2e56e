import contextlib
import gc
import io
import os
import sys

import pytest
import torch

import torchbucket as tb
from support import (
    KEYS,
    environment_for,
    make_tree,
    objects_under,
    run_python,
    script,
    started,
    tree_of,
)
from torchbucket.compat import moxing as mox
from torchbucket.compat._connector_files import ObjectWriter
from torchbucket.testing import Fault

TREE = {"a.txt": b"1", "sub/b.txt": b"22", "sub/deep/猫.bin": b"333", "sub/.hidden": b""}


@pytest.fixture(autouse=True)
def _on_obs(server, monkeypatch):
    for name, value in environment_for(server).items():
        if name.startswith("OBS_"):
            monkeypatch.setenv(name, value)
    monkeypatch.setattr("torchbucket.compat.moxing._access._settings", {})


@pytest.fixture(params=["obs://bucket/d", "s3://bucket/d", "local"])
def root(request, server, tmp_path):
    """The same calls give the same results on a disk and in a bucket."""
    if request.param == "local":
        make_tree(tmp_path / "d_old", {"x": b""})
        return str(make_tree(tmp_path / "d", TREE))
    server.put({f"d/{name}": data for name, data in TREE.items()} | {"d_old/x": b""})
    return request.param


def test_looking(root):
    file = mox.file
    file.make_dirs(f"{root}/new/empty")
    file.make_dirs(f"{root}/new/empty/")
    paths = [f"{root}/{name}" for name in ("a.txt", "sub", "sub/", "new/empty", "su")]
    assert list(map(file.exists, paths)) == [True, True, True, True, False]
    assert list(map(file.is_directory, paths)) == [False, True, True, True, False]
    assert file.list_directory(root) == file.list_directory(f"{root}/") == ["a.txt", "new", "sub"]
    assert file.list_directory(f"{root}/new/empty") == []
    assert file.list_directory(root, recursive=True, skip_dir=True) == sorted(TREE)
    folders = file.list_directory(root, recursive=True, remove_sep=False, skip_file=True)
    assert folders == ["new/", "new/empty/", "sub/", "sub/deep/"]
    assert sorted((top[len(root) :], sorted(a), sorted(b)) for top, a, b in file.walk(root)) == [
        ("", ["new", "sub"], ["a.txt"]),
        ("/new", ["empty"], []),
        ("/new/empty", [], []),
        ("/sub", ["deep"], [".hidden", "b.txt"]),
        ("/sub/deep", [], ["猫.bin"]),
    ]
    assert list(file.walk(f"{root}/absent")) == []
    entries = [(e.path, e.is_dir(), e.stat().length) for e in file.scan_dir(f"{root}/sub")]
    assert entries[1:] == [(f"{root}/sub/b.txt", False, 2), (f"{root}/sub/deep", True, 0)]
    for pattern, names in {
        "*.txt": ["a.txt"],
        "s?b/*": ["sub/b.txt", "sub/deep"],
        "**/[!c-z].txt": ["a.txt", "sub/b.txt"],
        "absent/*": [],
        "a.txt": ["a.txt"],
    }.items():
        assert file.glob(f"{root}/{pattern}") == [f"{root}/{name}" for name in names]
    status = file.stat(f"{root}/sub/b.txt")
    assert (status.length, status.is_directory, file.stat(root).is_directory) == (2, False, True)
    assert status.mtime_nsec > 1.7e18
    assert (file.get_size(f"{root}/a.txt"), file.get_size(root, recursive=True)) == (1, 6)
    for call in (file.stat, file.list_directory, file.read, file.File):
        with pytest.raises(file.MoxFileNotExistsException):
            call(f"{root}/absent")
    with pytest.raises(OSError, match="no folder"):
        file.mk_dir(f"{root}/absent/child")


def test_removing_and_renaming(root, tmp_path):
    file = mox.file
    for path in ("sub", "a.txt/", "absent"):
        file.remove(f"{root}/{path}")
    assert file.list_directory(root, recursive=True, skip_dir=True) == sorted(TREE)
    with pytest.raises((ValueError, OSError)):
        file.rename(root, f"{root}/sub/inside")
    file.rename(f"{root}/a.txt", f"{root}/c.txt")
    file.rename(f"{root}/c.txt", f"{root}/c.txt")
    file.make_dirs(f"{root}/sub/empty")
    file.rename(f"{root}/sub", f"{root}/renamed")
    file.rename(f"{root}/renamed", str(tmp_path / "moved"))
    assert (tmp_path / "moved/empty").is_dir()
    assert (file.list_directory(root), len(tree_of(tmp_path / "moved"))) == (["c.txt"], 3)
    file.remove(root, recursive=True)
    assert (file.exists(root), file.exists(f"{root}_old/x")) == (False, True)


def test_reading_and_writing(root):
    file, url = mox.file, f"{root}/log.txt"
    file.append(url, "一\r\n")
    file.append(url, b"2\n", binary=True)
    file.append_remote(f"{root}/a.txt", url)
    assert (file.read(url), file.read(url, binary=True)[-1:]) == ("一\r\n2\n1", b"1")
    with file.File(url) as lines:
        assert (lines.size(), lines.readline(), list(lines)) == (8, "一\r\n", ["2\n", "1"])
    with file.File(url, "r+b") as both:
        both.seek(-1, os.SEEK_END)
        both.write(b"34")
    log = file.File(url, "a")
    log.writelines(["5", "6"])
    log.flush()
    assert (file.read(url)[-4:], log.name, log.mode, log.writable()) == ("3456", url, "a", True)
    log.write("forgotten")
    del log
    gc.collect()
    assert file.read(url).endswith("56forgotten")
    file.File(url, "w").close()
    assert file.read(url) == ""


def test_a_failed_save_keeps_the_old_object(server):
    url = "obs://bucket/model.pt"
    torch.save({"epoch": 1}, mox.file.File(url, "wb"))
    with pytest.raises(AttributeError):
        torch.save(lambda: None, mox.file.File(url, "wb"))
    with pytest.raises(ZeroDivisionError), mox.file.File(url, "wb") as file:
        file.write(b"half") / 0
    gc.collect()
    source = f"""
        from torchbucket.compat import moxing as mox
        (file := mox.file.File({url!r}, "wb")).write(b"half") / 0
    """
    with started(script(source), server) as process:
        assert "is not replaced" in process.communicate()[0]
    with mox.file.File(url, "rb") as file:
        assert torch.load(file) == {"epoch": 1}


@pytest.mark.parametrize("wrap", [contextlib.closing, io.TextIOWrapper])
@pytest.mark.parametrize("is_connector", [False, True])
def test_an_exception_that_closes_a_file_through_a_wrapper(server, config, is_connector, wrap):
    def save(data, divisor):
        url = "obs://bucket/a"
        file = (
            ObjectWriter(tb.open(url, "wb", config=config))
            if is_connector
            else mox.file.File(url, "wb")
        )
        with wrap(file):
            file.write(data) / divisor

    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        save(b"whole", 1)
    with pytest.raises(ZeroDivisionError):
        save(b"half", 0)
    assert server.get("a") == b"whole"


@pytest.mark.parametrize(
    ("ending", "code", "is_stored"),
    [
        ("try: save(0)\nexcept ZeroDivisionError: sys.exit(1)", 1, False),
        ("files = save(1)\ntry: 1 / 0\nexcept ZeroDivisionError: exit('failed')", 1, False),
        ("try: save(0)\nexcept ZeroDivisionError: sys.exit(0)", 0, True),
        ("files = save(1)\nsys.exit(1)", 1, True),
    ],
)
def test_a_forgotten_file_when_the_script_exits(server, ending, code, is_stored):
    server.put({"a": b"old", "b": b"old"})
    source = f"""
        import sys, torchbucket as tb
        from torchbucket.compat import moxing as mox
        from torchbucket.compat._connector_files import ObjectWriter
        def save(divisor):
            a = mox.file.File("obs://bucket/a", "wb")
            b = ObjectWriter(tb.open("obs://bucket/b", "wb"))
            return a, b, (a.write(b"new") + b.write(b"new")) / divisor
        exec({ending!r})
    """
    with started(script(source), server) as process:
        assert process.communicate()[0].count("is not replaced") == (0 if is_stored else 2)
    assert process.returncode == code
    assert server.get("a") == server.get("b") == (b"new" if is_stored else b"old")


def test_text_is_utf_8_and_is_never_guessed(server):
    server.put({"marked": "训练".encode("utf-8-sig"), "gbk": "训练".encode("gbk")})
    for read in (mox.file.read, lambda url: mox.file.File(url).read()):
        assert read("obs://bucket/marked") == "训练"
        with pytest.raises(UnicodeDecodeError):
            read("obs://bucket/gbk")


@pytest.mark.parametrize("is_connector", [False, True])
def test_saving_in_a_handler_or_just_before_exiting_is_no_failure(server, config, is_connector):
    def opened(url="obs://bucket/model.pt"):
        return (
            ObjectWriter(tb.open(url, "wb", config=config))
            if is_connector
            else mox.file.File(url, "wb")
        )

    with opened() as file:
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            torch.save(1, file)
    assert tb.load("obs://bucket/model.pt") == 1
    with pytest.raises(SystemExit), opened() as file:
        sys.exit(torch.save(2, file))
    assert tb.load("obs://bucket/model.pt") == 2


@pytest.mark.parametrize("source_end", ["", "/"])
@pytest.mark.parametrize("target_end", ["", "/"])
def test_slashes_never_change_what_is_copied(server, root, source_end, target_end):
    mox.file.copy_parallel(root + source_end, f"obs://bucket/to{target_end}", threads=0)
    assert objects_under(server, "to") == {f"/{name}": data for name, data in TREE.items()}


def test_copying_some(server, root, tmp_path):
    mox.file.copy_parallel(root, str(tmp_path / "to"), file_list=["./a.txt", f"{root}/sub/b.txt"])
    mox.file.copy_parallel(f"{root}/a.txt", str(tmp_path / "to/one"))
    mox.file.copy(src_url=f"{root}/sub/b.txt", dst_url=str(tmp_path / "to/two"))
    assert tree_of(tmp_path / "to") == {
        "a.txt": b"1",
        "sub/b.txt": b"22",
        "one": b"1",
        "two": b"22",
    }
    with pytest.raises(FileNotFoundError, match=r"1 of file_list.*typo"):
        mox.file.copy_parallel(root, str(tmp_path / "to"), ["a.txt", "typo"])


def test_set_auth_and_the_reply_in_an_error(server, monkeypatch):
    for name in ("OBS_ENDPOINT", "OBS_SECRET_ACCESS_KEY", "OBS_SECURITY_TOKEN"):
        monkeypatch.setenv(name, "")
    keys = KEYS.access_key_id, KEYS.secret_access_key
    mox.file.set_auth(*keys, "127.0.0.1", server.port, is_secure=False, retry=1)
    mox.file.write("s3://bucket/a", "text")
    server.inject(Fault("error", "put"))
    with pytest.raises(mox.file.MoxFileRespException) as failure:
        mox.file.write("s3://bucket/a", "other")
    assert (failure.value.resp.status, server.get("a")) == (500, b"text")


def test_shift(server):
    server.put({f"d/{name}": data for name, data in TREE.items()})
    source = """
        import glob, os, pickle, pytest, shutil, tempfile
        from torchbucket.compat import moxing as mox
        mox.file.shift("os", "mox")
        mox.file.shift("os", "mox")
        root = "obs://bucket/d"
        os.makedirs(root + "/new", exist_ok=True)
        with open(os.path.join(root, "new", "n.txt"), "w", encoding="gbk") as file:
            print("猫", file=file)
        assert os.listdir(root) == ["a.txt", "new", "sub"]
        with pytest.raises(FileExistsError):
            open(root + "/a.txt", "x")
        with os.scandir(root) as entries:
            assert [entry.name for entry in entries if entry.is_dir()] == ["new", "sub"]
        assert os.path.isfile(root + "/a.txt") and not os.path.isfile(root) and os.path.isdir(root)
        assert os.stat(root + "/a.txt").st_size == os.path.getsize(root + "/a.txt") == 1
        assert glob.glob(root + "/*/*.txt") == [root + "/new/n.txt", root + "/sub/b.txt"]
        assert sum(len(names) for _, _, names in os.walk(root, followlinks=True)) == 5
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(root + "/sub", folder + "/sub")
            shutil.copy2(folder + "/sub/b.txt", folder + "/c.txt", follow_symlinks=False)
            shutil.move(folder + "/c.txt", root + "/c.txt")
        os.rename(root + "/c.txt", root + "/d.txt")
        pickle.loads(pickle.dumps(os.remove))(root + "/a.txt")
        assert shutil.move(root + "/sub/deep", root + "/new") == root + "/new/deep"
        shutil.rmtree(root + "/new/deep")
        shutil.rmtree(root + "/sub")
    """
    run_python(script(source), server)
    assert objects_under(server, "d/") == {
        "d.txt": b"22",
        "new/": b"",
        "new/n.txt": "猫\n".encode("gbk"),
    }
