import gzip
import os
import re

import pytest

import torchbucket as tb
from archives import tarred, zipped
from corpora import files_of
from image_runs import command, shades, succeeds
from support import environment_for, logged, make_tree
from torchbucket.data import inspect

PICTURES = shades(20)
FOLDERS = {
    "pictures": {f"corpus/{k}": v for k, v in PICTURES.items()} | {"corpus/README.md": b"hello"},
    "zip": {"corpus/a.zip": zipped(PICTURES)},
    "tar": {f"corpus/{n}.tar": tarred(PICTURES) for n in range(2)},
    "Parquet": files_of("parquet", [300, 200], size=200, group=50) | {"corpus/_SUCCESS": b""},
    "lines": files_of("jsonl", [3000, 2000], size=200) | {"corpus/README.md": b"hello"},
    "lines, compressed": files_of("jsonl.zst", [3000, 2000], size=200),
    "tar, compressed": files_of("tar.gz", [30, 20]),
    "objects": {f"corpus/{n}.txt": b"a document" for n in range(100)},
}


@pytest.fixture
def told(server, monkeypatch):
    monkeypatch.setattr(os, "environ", environment_for(server))

    def told(files, uri="s3://bucket/corpus"):
        server.put(files)
        return {line[:10].strip(): line[10:] for line in succeeds("inspect", uri).splitlines()}

    return told


def number_in(text):
    return int(re.search(r"[\d,]+", text)[0].replace(",", ""))


@pytest.mark.parametrize("kind", FOLDERS)
def test_its_code_runs_and_an_epoch_costs_what_it_says(kind, told, server):
    facts = told(FOLDERS[kind])
    assert facts["Format"] == kind.partition(",")[0]
    exec(facts["Python"], names := {"tb": tb})
    assert number_in(facts["Samples"]) == len(data := names["data"])
    server.take_log()
    assert sum(tb.Loader(data, 1, shuffle=True, collate_fn=len)) == len(data)
    requests = logged(server, "get")
    most = 2 if facts["An epoch"].startswith("at least") else 1.15
    assert 1 <= len(requests) / number_in(facts["An epoch"]) <= most
    size, unit = facts["An epoch"].split()[-2:]
    size = float(size.replace(",", "")) * {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20}[unit]
    assert size == pytest.approx(sum(request.sent for request in requests), rel=0.15)


def test_classes_columns_and_samples(told):
    facts = told(FOLDERS["pictures"])
    assert (facts["Classes"], facts["Such as"]) == (
        "2: dark (20), light (20)",
        "dark/0.png (PNG, 28 x 28, L)",
    )
    facts = told({"t.csv": b"File,label\ncorpus/dark/0.png,\x1b[2J\n"}, "s3://bucket/t.csv")
    assert facts["Python"].endswith("from_table('s3://bucket/t.csv', files='File', label='label')")
    assert facts["Such as"] == "File: corpus/dark/0.png  label: \\x1b[2J"
    assert "dtype" in told({"t/a.bin": bytes(4096)}, "s3://bucket/t")["Note"]
    assert "there is no file or folder" in command("inspect", "s3://bucket/none")[2]


@pytest.mark.parametrize("kind", ["lines", "lines, compressed", "tar"])
def test_large_data_is_estimated(kind, told, monkeypatch):
    exact = told(FOLDERS[kind])
    monkeypatch.setattr("torchbucket.data._inspection._LARGEST_INDEXED", 0)
    facts = told({})
    assert facts["Samples"].startswith("about ")
    assert number_in(facts["Samples"]) == pytest.approx(number_in(exact["Samples"]), rel=0.05)
    assert [facts[key] for key in ("Python", "Columns")] == [
        exact[key] for key in ("Python", "Columns")
    ]


PICTURE, LINES = next(iter(PICTURES.values())), b'{"a": 1}\n' * 50
PARQUET = FOLDERS["Parquet"]["corpus/001.parquet"]


@pytest.mark.parametrize(
    ("files", "pattern", "format", "samples"),
    [
        ({"a/1.xml": b"x", "a/2.xml": b"x", "b/1.png": PICTURE}, "", "pictures", 1),
        ({"_DSC1.png": PICTURE, "_DSC2.png": PICTURE}, "", "pictures", 2),
        ({"1.png": PICTURE, "2.png": PICTURE, "_SUCCESS": b""}, "", "pictures", 2),
        ({"1": PICTURE, "2": PICTURE, "a.md": b"x"}, "", "objects", 2),
        ({"1.png": PICTURE}, "/*.png", "pictures", 1),
        ({"a.jsonl": LINES, "b.jsonl": LINES, "README.txt": b"x"}, "", "lines", 100),
        ({"A.JSONL": LINES, "b.jsonl.gz": gzip.compress(LINES), "a.md": b"x"}, "", "lines", 100),
        ({"a.jsonl": LINES, "b.jsonl": LINES, "_c.jsonl": LINES, "a.md": b"x"}, "", "lines", 100),
        (
            {"a1.jsonl": LINES, "a2.jsonl": LINES, "a.md": b"x", "b.jsonl": LINES},
            "/a*",
            "lines",
            100,
        ),
        ({"a.parquet": PARQUET, "b.parquet": PARQUET, "LICENSE": b"x"}, "", "Parquet", 400),
        ({"a.tar": tarred({"1.png": PICTURE}), "b.zip": zipped({"1.txt": b"x"})}, "", "tar", 1),
        ({"a.bin": b"xy", "a.idx": b"x"}, "", "objects", 1),
    ],
)
def test_its_code_opens_only_the_data(tmp_path, files, pattern, format, samples):
    make_tree(tmp_path / "d", files)
    found = inspect(f"{tmp_path}/d{pattern}", "utf-8", None)
    assert (found.format, found.samples, len(eval(found.code))) == (format, samples, samples)


def test_the_largest_table_is_described_without_reading_all_of_it(tmp_path, monkeypatch):
    make_tree(tmp_path / "d", {"a.csv": b"x\n1\n", "b.csv": b"p,label\n" + b"a.png,1\n" * 99})
    exact = inspect(f"{tmp_path}/d", "utf-8", None)
    assert (exact.samples, exact.columns) == (99, ["p", "label"])
    monkeypatch.setattr("torchbucket.data._inspection._LARGEST_INDEXED", 0)
    monkeypatch.delattr("torchbucket.data._inspection.read_table")
    found = inspect(f"{tmp_path}/d", "utf-8", None)
    assert (found.is_estimate, found.code, found.examples) == (True, exact.code, exact.examples)


def test_its_code_has_the_settings_of_the_command(tmp_path):
    make_tree(tmp_path / "d", {"1.png": PICTURE})
    config = tb.StoreConfig(endpoint="http://127.0.0.1:9", anonymous=True)
    code = inspect(f"{tmp_path}/d", "utf-8", config).code
    assert code.endswith("config=tb.StoreConfig(endpoint='http://127.0.0.1:9', anonymous=True))")
