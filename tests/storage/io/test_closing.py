"""Whatever closes a writer, only a whole file replaces the old object."""

import contextlib
import gc
import gzip
import io
import tarfile
import zipfile

import pytest

import torchbucket as tb
from support import MIB, read, write


@pytest.fixture(params=["bucket", "folder"])
def place(request, tmp_path):
    if request.param == "folder":
        place = tmp_path / "k", None
    else:
        place = "s3://bucket/k", request.getfixturevalue("config")
    write(place[0], b"old", place[1])
    return place


def opened(place, mode="wb"):
    return tb.open(place[0], mode, config=place[1])


def text_wrapper(place, finish):
    with io.TextIOWrapper(opened(place)) as file:
        file.write("new")
        finish()


def buffered(place, finish):
    with io.BufferedWriter(opened(place)) as file:
        file.write(b"new" + bytes(9 * MIB))
        finish()


def gzipped(place, finish):
    with contextlib.closing(opened(place)) as raw, gzip.open(raw, "wt", 0) as file:
        file.write("new")
        finish()


def tarred(place, finish):
    with contextlib.ExitStack() as stack:
        stack.callback((raw := opened(place)).close)
        stack.enter_context(tarfile.open(fileobj=raw, mode="w|")).addfile(tarfile.TarInfo("new"))
        finish()


def zipped(place, finish):
    raw = opened(place)
    try:
        with zipfile.ZipFile(raw, "w") as archive:
            archive.writestr("new", b"")
            finish()
    finally:
        raw.close()


def text_mode(place, finish):
    with contextlib.closing(opened(place, "w")) as file:
        file.write("new")
        finish()


def interrupt():
    raise KeyboardInterrupt


def test_an_exception_leaves_the_old_object(place, capfd):
    for writing in (text_wrapper, buffered, gzipped, tarred, zipped, text_mode):
        write(place[0], b"old", place[1])
        with pytest.raises(KeyboardInterrupt):
            writing(place, interrupt)
        assert read(*place) == b"old", writing
        assert "k is not written, since it was closed during an exc" in capfd.readouterr().err
        writing(place, lambda: None)
        assert b"new" in read(*place), writing
        assert capfd.readouterr().err == ""


def test_an_emergency_save_appears_unless_it_fails_itself(place):
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(KeyboardInterrupt):
            text_wrapper(place, interrupt)
        assert read(*place) == b"old"
        text_wrapper(place, lambda: None)
        assert read(*place) == b"new"
        try:
            raise OSError
        except OSError:
            file = opened(place)
        file.write(b"newer")
        file.close()
        assert read(*place) == b"newer"
    with contextlib.suppress(MemoryError):
        try:
            raise MemoryError
        finally:
            zipped(place, lambda: None)
    assert read(*place).startswith(b"PK")


def test_an_exception_that_was_dealt_with_does_not_count(place):
    file = opened(place)
    with contextlib.suppress(KeyError):
        raise KeyError
    file.write(b"new")
    file.close()
    assert read(*place) == b"new"


@pytest.mark.parametrize(
    "wrap", [io.TextIOWrapper, lambda f: io.TextIOWrapper(io.BufferedWriter(f))]
)
def test_a_collected_wrapper_decides_nothing(place, capfd, wrap):
    wrap(opened(place)).write("half")
    gc.collect()
    assert read(*place) == b"old"
    assert "k is not written, since it was never closed" in capfd.readouterr().err
    with opened(place) as file:
        wrap(file).write("ne")
        file.write(b"w")
    assert read(*place) == b"new"


def test_the_end_of_an_iterator_is_no_failure(place):
    file, pieces = opened(place), iter([b"n", b"ew"])
    try:
        while True:
            file.write(next(pieces))
    except StopIteration:
        file.close()
    assert read(*place) == b"new"
