import contextlib
import gzip
import pickle

import fsspec
import pandas
import pytest

import torchbucket as tb
from support import config_for, make_tree, run_python, script, tree_of
from torchbucket.testing import Fault

FILES = {"d/a.csv": b"0123456789", "d/sub/b.csv": b"b", "d/sub/deep/c": b"c", "d_old/x": b""}


@pytest.fixture
def fs(server, config):
    server.put(FILES)
    return fsspec.filesystem("obs", config=config)


def test_pandas_and_pyarrow_need_no_import_of_ours(server):
    source = """
        import os, pandas, pyarrow.dataset, fsspec
        table = pandas.DataFrame({"kind": ["猫", "dog"] * 5000, "n": range(10000)})
        table.to_csv("bos://bucket/t.csv.gz", index=False)
        assert pandas.read_csv("bos://bucket/t.csv.gz").equals(table)
        table.to_parquet("obs://bucket/t.parquet")
        assert pandas.read_parquet("obs://bucket/t.parquet").equals(table)
        table.to_parquet("obs://bucket/parts", partition_cols=["kind"])
        parts = pyarrow.dataset.dataset("bucket/parts", filesystem=fsspec.filesystem("obs"))
        assert sorted(parts.to_table()["n"].to_pylist()) == list(range(10000))
        os._exit(0)  # PyArrow's threads may abort an exit just after a scan, on any file system
    """
    run_python(script(source), server)


def test_looking_around_gives_what_a_local_folder_does(fs, tmp_path):
    disk, root = fsspec.filesystem("file"), str(make_tree(tmp_path, FILES))
    for method, path, options in [
        ("ls", "/d", {"detail": False}),
        ("ls", "/d/a.csv", {"detail": False}),
        ("find", "/d", {}),
        ("find", "/d/a.csv", {}),
        ("find", "/d", {"withdirs": True, "maxdepth": 2}),
        ("glob", "/d/**/*.csv", {}),
        ("glob", "/d*/*", {}),
    ]:
        expected = sorted(getattr(disk, method)(root + path, **options))
        found = getattr(fs, method)(f"obs://bucket{path}", **options)
        assert found == [name.replace(root, "bucket") for name in expected], (method, path)
    assert (fs.isdir("bucket/d"), fs.isfile("bucket/d"), fs.exists("bucket/d_")) == (
        True,
        False,
        False,
    )
    assert (fs.du("bucket/d"), fs.modified("bucket/d/a.csv").year > 2020) == (12, True)


def test_moving_bytes(fs, server, tmp_path):
    assert pickle.loads(pickle.dumps(fs)).cat_file("bucket/d/a.csv", 2, -5) == b"234"
    for part in ("ne", "w"):  # as Lightning's CSVLogger writes
        with fs.open("bucket/d/new", "a") as file:
            file.write(part)
    assert server.get("d/new") == b"new"
    fs.get("bucket/d", str(tmp_path / "down"), recursive=True)
    fs.put(str(tmp_path / "down"), "bucket/up", recursive=True)
    fs.mv("bucket/up", "bucket/moved", recursive=True)
    fs.rm("bucket/d", recursive=True)
    assert server.keys() == [
        "d_old/x",
        *(f"moved/{name}" for name in sorted(tree_of(tmp_path / "down"))),
    ]
    assert len(server.keys()) == 5


def test_a_folder_may_be_named_along_with_its_contents(fs, server):
    before = server.keys()
    server.put(dict.fromkeys(["h/a/x", "h/a/b/y", "h/a-b/x", "h/c", "q/a/x", "q/b/x"], b""))
    fs.rm("bucket/h/**", recursive=True)
    fs.rm(["bucket/q/a", "bucket/q/a/x", "bucket/q/b"], recursive=True)
    assert server.keys() == before


def test_a_transaction_is_whole_or_absent(fs, server):
    def write(error):
        with fs.transaction:
            with fs.open("bucket/d/a.csv", "w") as file:
                file.write("new")
            assert server.get("d/a.csv") == FILES["d/a.csv"]
            if error:
                raise error

    with pytest.raises(KeyError):
        write(KeyError)
    write(None)
    assert server.get("d/a.csv") == b"new"


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("by", ["fs", "fsspec", "transaction"])
def test_an_error_publishes_nothing(fs, server, config, by, compression):
    def write(error):
        with fs.transaction if by == "transaction" else contextlib.nullcontext():
            uri, options = "obs://bucket/d/a.csv", {"mode": "wt", "compression": compression}
            opened = fsspec.open(uri, config=config, **options) if by == "fsspec" else None
            with contextlib.suppress(KeyError), opened or fs.open(uri, **options) as file:
                file.write("new")
                if error:
                    raise error
        return server.get("d/a.csv")

    assert write(KeyError) == FILES["d/a.csv"]
    assert (gzip.decompress if compression else bytes)(write(None)) == b"new"


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_pandas_publishes_nothing_after_an_error(server, config, name):
    class Unprintable:
        def __str__(self):
            raise KeyError

    server.put({name: b"old"})
    table = pandas.DataFrame({"n": [1, 2, Unprintable()]})
    with pytest.raises(KeyError):
        table.to_csv(f"obs://bucket/{name}", chunksize=1, storage_options={"config": config})
    assert server.get(name) == b"old"


def test_an_outage_is_not_taken_for_absence(server):
    server.inject(Fault("error", times=None))
    fs = fsspec.filesystem("bos", config=config_for(server, max_attempts=1))
    for ask in (fs.exists, fs.isdir, fs.isfile):
        with pytest.raises(tb.UnavailableError):
            ask("bucket/d")


def test_another_packages_scheme_is_left_to_it(server, tmp_path):
    theirs = {
        "their_fs.py": b"import fsspec\nclass Bos(fsspec.AbstractFileSystem): pass",
        "s3fs.py": b"__version__ = '2030'\nclass S3FileSystem: pass",
        "their_fs-1.dist-info/METADATA": b"Name: their-fs\nVersion: 1",
        "their_fs-1.dist-info/entry_points.txt": b"[fsspec.specs]\nbos = their_fs.Bos",
    }
    source = f"""
        import sys
        sys.path.append("{make_tree(tmp_path, theirs)}")  # last, so that ours is found first
        import fsspec, torchbucket.integrations.fsspec
        torchbucket.integrations.fsspec.register()
        print(*(fsspec.get_filesystem_class(s).__module__ for s in ("bos", "s3", "obs")))
    """
    assert run_python(script(source), server).split() == [
        "their_fs",
        "s3fs",
        "torchbucket.integrations.fsspec",
    ]
