"""Staging removes what it brought and the source no longer has, and nothing else."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import torchbucket as tb
from archives import tarred, zipped
from support import (
    FIXTURES,
    TESTS,
    environment_for,
    logged,
    make_tree,
    run_python,
    script,
    started,
    tree_of,
    wait_until,
)
from torchbucket.job import _machine
from torchbucket.job._archives import unpack
from torchbucket.storage.backends._remote import RemoteStore
from torchbucket.testing import Fault

FLOWERS = {"daisy/1.jpg": b"1", "daisy/2.jpg": b"2", "rose/red/3.jpg": b"3"}
DAISY = {"daisy/1.jpg": b"1"}
OWN = {"daisy/notes.txt": b"mine", "cache.pkl": b"mine"}


@pytest.fixture(autouse=True)
def _keys(server, monkeypatch):
    monkeypatch.setattr(os, "environ", environment_for(server))


def stage(data="s3://bucket/d", **options):
    """As in a new process."""
    while _machine._joined:
        os.close(_machine._joined.popitem()[1])
    return Path(tb.prepare(data=data, argv=[], **options).dataset_path)


def publish(server, files, start="d/"):
    for key in server.keys():
        if key.startswith(start):
            server.delete(key)
    server.put({start + name: data for name, data in files.items()})


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("source", ["bucket", "disk", "zip", "tar in a folder"])
def test_a_deleted_file_goes_and_the_users_own_stay(server, tmp_path, source, is_named):
    def update(files):
        if source == "disk":
            shutil.rmtree(tmp_path / "source", ignore_errors=True)
            return stage({"set": make_tree(tmp_path / "source", files)}) / "set"
        if source == "zip":
            server.put(
                {"d.zip": zipped({f"{os.path.dirname(name)}/": b"" for name in files} | files)}
            )
            return stage("s3://bucket/d.zip")
        if source == "bucket":
            publish(server, files)
            return stage()
        publish(server, {"set.tar": tarred(files)})
        return stage(unpack=True) / "set"

    if is_named:
        os.environ["DATASET_PATH"] = str(tmp_path / "named")
    folder = make_tree(update(FLOWERS), OWN)
    shutil.copy2(folder / "daisy/2.jpg", folder / "daisy/copy.jpg")
    shutil.rmtree(tmp_path / "tmp")  # as in a new container
    assert tree_of(update(DAISY)) == DAISY | OWN | {"daisy/copy.jpg": b"2"}
    assert sorted(os.listdir(folder)) == ["cache.pkl", "daisy"]  # no empty class, and no record


def test_an_edited_file_and_an_equal_one_that_was_there_are_the_users(server, tmp_path, capfd):
    os.environ["DATASET_PATH"] = str(make_tree(tmp_path / "named", {"daisy/2.jpg": b"2"}))
    publish(server, FLOWERS)
    make_tree(stage(), {"rose/red/3.jpg": b"4"})
    publish(server, DAISY)
    assert tree_of(stage()) == FLOWERS | {"rose/red/3.jpg": b"4"}
    assert "edited there: ['rose/red/3.jpg']" in capfd.readouterr().err


def test_folders_follow_the_source(server):
    publish(server, {"a": b"1", "b/1": b"2", "marked/": b"", "marked/1": b"", "empty/": b""})
    stage()
    publish(server, {"a/1": b"1", "b": b"2", "marked/": b""})
    assert tree_of(folder := stage()) == {"a/1": b"1", "b": b"2"}
    assert sorted(os.listdir(folder)) == ["a", "b", "marked"]


def test_nothing_is_removed_through_a_link(server, tmp_path):
    publish(server, FLOWERS)
    folder = stage()
    (folder / "rose").rename(tmp_path / "moved")
    (folder / "rose").symlink_to(tmp_path / "moved")
    publish(server, DAISY)
    stage()
    assert tree_of(tmp_path / "moved") == {"red/3.jpg": b"3"}


def test_an_archive_that_leaves_the_source_takes_its_files_along(server):
    publish(server, {"a.zip": zipped(FLOWERS), "b": b""})
    make_tree(folder := stage(unpack=True), {"own.zip": zipped(DAISY)})
    stage(unpack=True)
    (folder / "own.zip").unlink()  # so its files are the only copy
    publish(server, {"b": b""})
    assert tree_of(stage(unpack=True)) == {"b": b"", "own/daisy/1.jpg": b"1"}


def test_what_was_unpacked_in_place_outlives_its_archive(tmp_path):
    folder = stage(make_tree(tmp_path / "mine", {"a.zip": zipped(DAISY)}), unpack=True)
    (folder / "a.zip").unlink()
    assert tree_of(stage(folder, unpack=True) / "a") == DAISY


def test_several_inputs_in_one_folder(server, tmp_path):
    os.environ["DATASET_PATH"] = os.environ["PRETRAIN_MODEL_PATH"] = str(tmp_path / "named")
    server.put({"a/1": b"", "a/2": b"", "b/1": b"", "c.zip": zipped({"1": b""}), "w.pt": b""})
    data = {name: f"s3://bucket/{name}" for name in ("a", "b", "c.zip")}
    folder = stage(data, pretrained="s3://bucket/w.pt")
    assert sorted(tree_of(folder)) == ["a/1", "a/2", "b/1", "c/1", "w.pt"]
    server.delete("a/2")
    server.take_log()
    stage({"a": data["a"]}, pretrained="s3://bucket/w.pt")
    assert (sorted(tree_of(folder)), logged(server, "get")) == (["a/1", "w.pt"], [])
    tb.prepare(data={"b": data["b"]}, argv=[])  # the same script still needs the first
    assert sorted(tree_of(folder)) == ["a/1", "b/1", "w.pt"]


def test_a_listing_that_fails_or_is_empty_removes_nothing(server, monkeypatch):
    publish(server, FLOWERS)
    folder = stage()
    for files, message in [({}, "no file or folder"), ({"": b""}, "has no files now")]:
        publish(server, files)
        with pytest.raises(tb.NotFoundError, match=message):
            stage()
    publish(server, DAISY)
    scan = RemoteStore.scan

    def breaks_off(store, prefix, *, recursive=True):
        yield from scan(store, prefix, recursive=recursive)
        if recursive:
            raise tb.UnavailableError("the next page never came")

    monkeypatch.setattr(RemoteStore, "scan", breaks_off)
    with pytest.raises(tb.UnavailableError):
        stage()
    assert tree_of(folder) == FLOWERS


def test_what_a_killed_job_brought_is_removed(server, tmp_path):
    os.environ["DATASET_PATH"] = str(folder := tmp_path / "named")
    publish(server, FLOWERS | {"stuck": b"4"})
    server.inject(Fault("stall", "get", key="stuck", times=99))
    with started(script("import torchbucket as tb; tb.prepare(data='s3://bucket/d')"), server) as p:
        wait_until(lambda: all((folder / name).exists() for name in FLOWERS))
        p.send_signal(signal.SIGKILL)
    make_tree(folder, {"stuck": b"mine"})
    publish(server, DAISY)
    assert tree_of(stage()) == DAISY | {"stuck": b"mine"}


def test_a_folder_that_was_staged_without_a_record(server, capfd):
    publish(server, DAISY)
    shutil.rmtree((folder := stage()).parent)
    publish(server, FLOWERS | {"later": b"4"})
    tb.copy("s3://bucket/d", folder)
    os.utime(make_tree(folder, OWN) / "cache.pkl", ns=(1, 1))
    publish(server, DAISY | {"later": b"4"})
    assert tree_of(stage()) == DAISY | OWN | {"later": b"4"}
    assert "such as ['cache.pkl']. They may be your own" in capfd.readouterr().err
    publish(server, DAISY)
    assert tree_of(stage()) == DAISY | OWN


def test_an_archive_that_was_unpacked_with_only_a_note(server, tmp_path):
    os.environ["DATASET_PATH"] = folder = str(tmp_path / "named")
    Path("old.zip").write_bytes(zipped(FLOWERS))
    unpack("old.zip", folder, 100, "old.zip", set())
    note = _machine.SharedNote("archive", folder, "d.zip")
    note.write({"version": 1, "entries": {}, "own": ["daisy", "rose"]})
    notes = Path(folder, "daisy/notes.txt")
    wait_until(lambda: notes.write_bytes(b"mine") and notes.stat().st_ctime > note.written_at())
    server.put({"d.zip": zipped(DAISY)})
    assert tree_of(stage("s3://bucket/d.zip")) == DAISY | {"daisy/notes.txt": b"mine"}


def test_a_stored_record_of_version_1(server, tmp_path):
    os.environ["DATASET_PATH"] = str(folder := make_tree(tmp_path / "named", FLOWERS))
    for name in FLOWERS:
        os.utime(folder / name, ns=(5, 5))
    record = Path(shutil.copy(FIXTURES / "staged-v1.jsonl", tmp_path / ".named.torchbucket"))
    publish(server, DAISY)
    assert tree_of(stage()) == DAISY | {"daisy/2.jpg": b"2"}  # which it does not name
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(tb.DataError, match="upgrade torchbucket"):
        stage()


def test_without_keys_through_moxing(server, tmp_path):
    """Against a stand-in, made from MoXing's documentation."""
    source = make_tree(tmp_path / "obs/bucket/d", FLOWERS)
    variables = {"OBS_ACCESS_KEY_ID": "", "OBS_SECRET_ACCESS_KEY": "", "MA_JOB_DIR": "/nowhere"}
    variables |= {"STAND_IN_ROOT": str(tmp_path / "obs"), "PYTHONPATH": str(TESTS / "stand_ins")}
    variables["DATASET_PATH"] = str(folder := make_tree(tmp_path / "named", OWN))
    command = script("import torchbucket as tb; tb.prepare(data='obs://bucket/d')")
    run_python(command, server, **variables)
    shutil.rmtree(source / "rose")
    assert "Removed 1 file" in run_python(command, server, **variables)
    assert tree_of(folder) == DAISY | OWN | {"daisy/2.jpg": b"2"}
