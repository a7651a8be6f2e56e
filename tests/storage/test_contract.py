"""What every store must do, as far as it says that it can list and write."""

import gc
import io
import random
import zipfile

import pytest

import torchbucket as tb
from support import MIB, random_bytes, read, write
from torchbucket.storage import Future, connect, run, run_all
from torchbucket.storage.backends._local import LocalStore
from torchbucket.storage.backends._multipart import MultipartStore
from torchbucket.storage.copying._copy import Copying
from torchbucket.storage.copying._transfer import File

AWKWARD_KEYS = [
    "with space.txt",
    " leading and trailing ",
    "数据集/猫 和 狗.jpg",
    "a+b.txt",
    "100%.txt",
    "a%20b%2F.txt",
    "hash#tag?x=1&y=2",
    "[brackets]{braces}<angles>",
    "quote'\"~*(1)=;:@,$!",
    "double//slash",
    "emoji-🐈",
    "back\\slash",
]
LARGE = random_bytes(21 * MIB + 123)


@pytest.fixture
def store(backend):
    return connect(backend.root, backend.config)[0]


@pytest.fixture
def prefix(backend):
    return connect(backend.root, backend.config)[1]


@pytest.fixture
def writable(store):
    if not store.can_write:
        pytest.skip("it can only be read")


def given(backend, name, data):
    """By any means."""
    if backend.files is None:
        write(backend.root + name, data, backend.config)
    else:
        backend.files[connect(backend.root, backend.config)[1] + name] = data


def listed(store, prefix, name):
    if not store.can_list:
        return [run(store.head, prefix + name)]
    return [info for page in store.scan(prefix) for info in page]


def names(store, prefix):
    return sorted(key.removeprefix(prefix) for page in store.scan(prefix) for key in page.keys)


def fill(store, prefix, keys):
    list(run_all(Future(store.put, prefix + key, key.encode()) for key in keys))


def open_uploads(store, prefix, key):
    # MinIO lists only the uploads of one whole key.
    return run(store.list_uploads, prefix + key)


@pytest.mark.usefixtures("writable")
def test_awkward_keys_round_trip(backend, store, prefix):
    has_folders = backend.name in ("minio", "local", "fsspec", "own")
    keys = [key for key in AWKWARD_KEYS if not (has_folders and "//" in key)]
    if store.scheme == "az":
        with pytest.raises(tb.ConfigError, match="backslash"):
            write(backend.root + keys.pop(), b"", backend.config)
    for key in keys:
        write(backend.root + key, key.encode(), backend.config)
    assert names(store, prefix) == sorted(keys)
    for key in keys:
        assert read(backend.root + key, backend.config) == key.encode()
        run(store.copy, store, run(store.head, prefix + key), f"{prefix}copy/{key}")
        assert read(f"{backend.root}copy/{key}", backend.config) == key.encode()
        if not isinstance(store, LocalStore | MultipartStore):
            tb.copy(backend.root + key, f"{backend.root}again/{key}", config=backend.config)
            assert read(f"{backend.root}again/{key}", backend.config) == key.encode()
    run(store.delete_many, [prefix + key for key in names(store, prefix)])
    assert names(store, prefix) == []


def test_empty_object(backend, store, prefix):
    given(backend, "empty", b"")
    assert read(backend.root + "empty", backend.config) == b""
    (info,) = listed(store, prefix, "empty")
    assert info.size == 0
    assert run(store.read, info, 0, 0) == b""


def test_head_get_and_listing_agree(backend, store, prefix):
    given(backend, "k", b"0123456789")
    info = run(store.head, prefix + "k")
    assert listed(store, prefix, "k") == [info]
    assert run(store.get, info.key, 10) == (info, b"0123456789")
    assert run(store.get, info.key, 9) == (info, None)
    for start, stop in [(0, 10), (0, 1), (9, 10), (3, 7)]:
        assert run(store.read, info, start, stop) == b"0123456789"[start:stop]


def test_missing_object_is_named(backend):
    with pytest.raises(tb.NotFoundError, match="nothing-here") as caught:
        tb.open(backend.root + "nothing-here", config=backend.config)
    assert isinstance(caught.value, FileNotFoundError)


def test_replaced_object_is_an_error_not_a_mix(backend):
    given(backend, "k", b"a" * MIB)
    with tb.open(backend.root + "k", config=backend.config) as file:
        assert file.read(10) == b"a" * 10
        given(backend, "k", b"b" * MIB)
        if backend.name in ("hub", "web-without-ranges"):  # which still have the old one
            assert file.read() == b"a" * (MIB - 10)
        else:
            with pytest.raises(tb.ChangedError, match="/k has changed"):
                file.read()


@pytest.mark.parametrize("size", [8 * MIB - 1, 8 * MIB, 8 * MIB + 1, 16 * MIB])
def test_sizes_around_a_part(backend, size):
    given(backend, "k", LARGE[:size])
    assert read(backend.root + "k", backend.config) == LARGE[:size]


def test_reader_behaves_like_a_file(backend, store):
    if store.can_write:
        with tb.open(backend.root + "k", "wb", config=backend.config) as file:
            for at in range(0, len(LARGE), 3_000_001):
                file.write(LARGE[at : at + 3_000_001])
            assert file.tell() == len(LARGE)
    else:
        given(backend, "k", LARGE)
    reference, choose = io.BytesIO(LARGE), random.Random(0)
    with tb.open(backend.root + "k", config=backend.config) as file:
        for _ in range(150):
            size = choose.choice([0, 1, 100, 70_000, 300_000, 1_100_000, 5 * MIB])
            match choose.choice(["jump", "skip", "end", "read", "read", "into", "into", "line"]):
                case "jump":
                    at = choose.randrange(len(LARGE) + 100)
                    assert file.seek(at) == reference.seek(at)
                case "skip":
                    by = max(-file.tell(), choose.choice([size, -size]))
                    assert file.seek(by, 1) == reference.seek(by, 1)
                case "end":
                    assert file.seek(-size, 2) == reference.seek(-size, 2)
                case "read":
                    assert file.read(size) == reference.read(size)
                case "into":
                    ours, theirs = bytearray(size), bytearray(size)
                    assert file.readinto(ours) == reference.readinto(theirs)
                    assert ours == theirs
                case "line":
                    assert file.readline() == reference.readline()


@pytest.mark.usefixtures("writable")
def test_text_and_zip_files(backend):
    with tb.open(backend.root + "t", "w", config=backend.config) as file:
        file.write("\ufeff第一行\r\nsecond\n")
    with tb.open(backend.root + "t", "r", config=backend.config) as file:
        assert list(file) == ["第一行\n", "second\n"]
    with (
        tb.open(backend.root + "z", "wb", config=backend.config) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        archive.writestr("member", b"content")
    with tb.open(backend.root + "z", config=backend.config) as file:
        assert zipfile.ZipFile(file).read("member") == b"content"


@pytest.mark.parametrize("data", [b"new", LARGE, "text"], ids=["small", "parts", "text"])
@pytest.mark.parametrize("ending", [RuntimeError, KeyboardInterrupt, "forgotten"])
@pytest.mark.usefixtures("writable")
def test_unfinished_write_leaves_the_old_object(backend, store, prefix, data, ending):
    write(backend.root + "k", b"old", backend.config)
    file = tb.open(backend.root + "k", "w" if data == "text" else "wb", config=backend.config)
    file.write(data)
    file.flush()
    assert read(backend.root + "k", backend.config) == b"old"
    lists_uploads = isinstance(store, LocalStore | MultipartStore)
    assert len(open_uploads(store, prefix, "k")) == (data is LARGE and lists_uploads)
    if ending == "forgotten":
        del file
        gc.collect()
    else:
        with pytest.raises(ending), file:
            raise ending
    assert read(backend.root + "k", backend.config) == b"old"
    assert names(store, prefix) == ["k"]
    assert open_uploads(store, prefix, "k") == []


@pytest.mark.usefixtures("writable")
def test_copy_by_parts_is_pinned_to_its_source(backend, store, prefix, monkeypatch):
    monkeypatch.setattr("torchbucket.storage.copying._transfer._SERVER_PART", 5 * MIB)
    write(backend.root + "a", LARGE, backend.config)
    info = run(store.head, prefix + "a")
    tb.copy(backend.root + "a", backend.root + "b", config=backend.config)
    assert read(backend.root + "b", backend.config) == LARGE
    if store.scheme != "bos":  # which may ignore conditions
        write(backend.root + "a", LARGE[::-1], backend.config)
        with pytest.raises(tb.CopyError, match="has changed"):
            Copying(store, store, None, progress=False).run([File(info, prefix + "c", 0)])
        assert open_uploads(store, prefix, "c") == []


@pytest.mark.usefixtures("writable")
def test_listing_and_deleting_over_several_pages(store, prefix):
    keys = [f"{folder}/{number:04}" for folder in ("a", "a.b", "类 +") for number in range(750)]
    fill(store, prefix, keys)
    assert names(store, prefix) == sorted(keys)
    run(store.delete_many, [prefix + key for key in [*keys[1:], "never-existed"]])
    run(store.delete, prefix + "never-existed")
    assert names(store, prefix) == keys[:1]


def test_listing_one_level_and_by_a_plain_prefix(backend, store, prefix):
    if not store.can_list:
        pytest.skip("it cannot be listed")
    for name in ("a/1", "a/b/2", "ab", "c d/3"):
        given(backend, name, b"1")
    pages = list(store.scan(prefix, recursive=False))
    assert [key for page in pages for key in page.keys] == [prefix + "ab"]
    assert [name for page in pages for name in page.folders] == [prefix + "a/", prefix + "c d/"]
    assert names(store, prefix + "a") == ["/1", "/b/2", "b"]
    assert names(store, prefix + "none/") == []
