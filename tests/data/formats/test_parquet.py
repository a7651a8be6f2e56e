import datetime
import decimal
import json

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field
from typer.testing import CliRunner

import torchbucket as tb
from corpora import files_of, parquet, text_for
from samples import png
from support import logged, make_tree
from torchbucket.cli._main import app
from torchbucket.data.formats import _parquet, _parquet_index

from_parquet = tb.ObjectDataset.from_parquet
NOON = datetime.datetime(2020, 1, 1, 12)
TABLE = pa.Table.from_pylist(
    [
        {
            "n": n,
            "text": None if n % 7 == 0 else f"文本 {n}",
            "kind": "ab"[n % 2],
            "a.b": n / 4,
            "ids": [*range(n % 4)],
            "chat": [{"role": "user", "turns": [n]}],
            "a": {"b": n, "c": b"\0"},
            "when": NOON + datetime.timedelta(n),
            "zoned": NOON.replace(tzinfo=datetime.timezone.utc),
            "price": decimal.Decimal(n) / 100,
            "is_odd": n % 2 == 1,
        }
        for n in range(300)
    ]
)


def by_duckdb(path):
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.from_arrow(TABLE).write_parquet(str(path))


def by_pyarrow(**options):
    return lambda path: pq.write_table(TABLE, path, row_group_size=110, **options)


WRITERS = {
    **{codec: by_pyarrow(compression=codec) for codec in ("none", "gzip", "zstd", "lz4", "brotli")},
    "pages": by_pyarrow(data_page_version="2.0", data_page_size=99, write_page_index=True),
    "old": by_pyarrow(flavor="spark", store_schema=False, use_compliant_nested_type=False),
    "pandas": lambda path: TABLE.to_pandas().astype({"kind": "category"})[::-2].to_parquet(path),
    "polars": lambda path: polars.from_arrow(TABLE).write_parquet(path, row_group_size=110),
    "duckdb": by_duckdb,
}


@pytest.fixture(params=["whole", "in pieces"])
def _either_way(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr("torchbucket.data.order._windows.LARGEST_WINDOW", 1500)
        for module in (_parquet, _parquet_index):
            monkeypatch.setattr(module, "LARGEST_WHOLE", 400)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("writer", WRITERS)
def test_rows_are_those_that_pyarrow_reads(tmp_path, writer):
    WRITERS[writer](path := tmp_path / "a.parquet")
    rows, data = pq.read_table(path).to_pylist(), from_parquet(path)
    assert list(data) == rows
    assert [data[n] for n in (99, 3, -1)] == [rows[n] for n in (99, 3, -1)]
    names = ["chat", "n", "a"]
    assert list(from_parquet(path, columns=names)) == [{n: row[n] for n in names} for row in rows]


def test_only_footers_and_the_wanted_columns_are_fetched(server, config):
    server.put(files := files_of("parquet", [1000] * 3, size=1000, group=500))
    data = from_parquet("s3://bucket/corpus", columns=["n"], config=config)
    assert [request.sent for request in logged(server, "get")] == [32 << 10] * 3
    assert list(data) == [{"n": n} for n in range(3000)]
    assert sum(r.sent for r in logged(server, "get")) < sum(map(len, files.values())) / 100


def test_a_large_row_group_is_not_fetched_whole_for_its_first_row(server, config, monkeypatch):
    monkeypatch.setattr("torchbucket.data.order._windows.LARGEST_WINDOW", 1 << 20)
    texts = [text_for(n, 500) for n in range(40_000)]
    server.put({"a.parquet": parquet({"text": texts}, compression="none")})
    data = from_parquet("s3://bucket/a.parquet", config=config)
    assert data[0] == {"text": texts[0]}
    assert sum(request.sent for request in logged(server, "get")) < 5 << 20
    assert [row["text"] for row in data] == texts


def test_a_row_beyond_the_budget_is_refused_by_name(tmp_path):
    make_tree(tmp_path, {"a.parquet": parquet({"text": ["x" * (40 << 20)]}, compression="zstd")})
    with pytest.raises(tb.DataError, match=r"a.parquet, row group 0, .*memory_budget_mib"):
        from_parquet(tmp_path, config=tb.StoreConfig(memory_budget_mib=32))


def test_hive_folders_become_columns(tmp_path):
    table = pa.table({"n": [1, 2, 3], "year": [2020, 2021, 2021], "lang": ["zh/Hans", None, "en"]})
    pq.write_to_dataset(table, tmp_path / "run=1", ["year", "lang"])
    make_tree(tmp_path / "run=1", {"_SUCCESS": b"", "year=2020/.a.crc": b"?", "README.md": b"?"})
    data = from_parquet(tmp_path / "run=1")
    assert sorted(data, key=lambda row: row["n"]) == table.to_pylist()
    only = from_parquet(tmp_path / "run=1", columns=["year"], filter=field("lang") == "en")
    assert list(only) == [{"year": 2021}]
    assert list(from_parquet(tmp_path / "run=1/year=2020")) == [{"n": 1, "lang": "zh/Hans"}]


@pytest.mark.parametrize(
    "condition",
    [
        field("n") >= 150,
        field("text") != "x",
        field("score") > 0,
        field("a", "b") < 20,
        (field("n") > 250) | field("text").is_null(),
        field("n").isin([3, 299]) & (field("kind") == "b"),
        [("kind", "=", "a"), ("n", "<", 120)],
    ],
    ids=range(7),
)
def test_a_filter_keeps_exactly_the_rows_that_pass(tmp_path, condition):
    table = TABLE.append_column("score", pa.array([1.0, float("nan"), 2.0] * 100))
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=100)
    expected = table.filter(pq.filters_to_expression(condition)).select(["n"]).to_pylist()
    data = from_parquet(path, columns=["n"], filter=condition)
    assert list(data) == expected
    shuffled = sum(tb.Loader(data, 8, shuffle=True, collate_fn=list), [])
    assert sorted(shuffled, key=lambda row: row["n"]) == expected


def test_statistics_spare_a_filter_from_reading(server, config):
    server.put(files_of("parquet", [100], group=10))
    data = from_parquet("s3://bucket/corpus", filter=[("n", ">=", 70)], config=config)
    assert (len(data), len(logged(server, "get"))) == (30, 1)
    assert [row["n"] for row in data] == [*range(70, 100)]
    assert len(logged(server, "get")) == 3


def test_schemas_are_unified_or_named(tmp_path):
    files = {
        "a": {"x": pa.array([1], "int32"), "y": [None]},
        "b": {"y": ["é"], "x": [1.5], "z": [2]},
    }
    make_tree(tmp_path, {name: parquet(columns) for name, columns in files.items()})
    rows = list(from_parquet(tmp_path))
    assert repr(rows) == repr([{"x": 1.0, "y": None, "z": None}, {"x": 1.5, "y": "é", "z": 2}])
    assert len(from_parquet(tmp_path, filter=field("z") > 0)) == 1
    make_tree(tmp_path, {"c": parquet({"x": ["one"], "z": [3]})})
    with pytest.raises(tb.DataError, match=r"columns of .*/c do not fit those of .*/a"):
        from_parquet(tmp_path)
    assert list(from_parquet(tmp_path, columns="z")) == [{"z": None}, {"z": 2}, {"z": 3}]


def hub_file(names, labels):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    images = [{"bytes": png(np.zeros((1, 1), "u1")), "path": "a.png"}] * len(labels)
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    return parquet(pa.table({"image": images, "label": labels}, metadata=notes))


def test_the_hubs_pictures_and_classes(tmp_path):
    make_tree(
        tmp_path, {"a": hub_file(["dog", "cat"], [1, -1]), "b": hub_file(["ant", "ant"], [1])}
    )
    data = from_parquet(tmp_path / "a")
    assert (data.classes, [row["label"] for row in data]) == (["dog", "cat"], [1, -1])
    assert (data[0]["image"].label, tb.open_image(data[0]["image"]).size) == (1, (1, 1))
    both = data + from_parquet(tmp_path / "b")
    assert [both.classes[both[n]["label"]] for n in (0, 2)] == ["cat", "ant (2)"]
    from_parquet(tmp_path / "a", classes=["cat", "dog"]).save_manifest(tmp_path / "_index")
    assert tb.ObjectDataset.from_manifest(tmp_path / "_index")[0]["label"] == 0
    with pytest.raises(tb.DataError, match="/a has the classes"):
        from_parquet(tmp_path)


GOOD = parquet({"n": range(99)})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (GOOD[:-20], {}, "a.parquet is cut off"),
        (b"", {}, "a.parquet is not Parquet"),
        (b"n,text\n1,a", {}, "a.parquet is not Parquet"),
        (GOOD[:-200] + bytes(192) + GOOD[-8:], {}, "a.parquet cannot be read as Parquet"),
        (GOOD[:50] + GOOD[300:], {}, "at byte 4 lies outside it"),
        (parquet({"n": []}), {}, "has no rows"),
        (GOOD, {"columns": ["m"]}, r"no column 'm'; there are \['n'\]"),
        (GOOD, {"filter": field("m") > 1}, "no column 'm'"),
        (GOOD, {"filter": field("n") > "x"}, "the filter does not fit"),
        (GOOD, {"filter": field("n") > 99}, "no rows that pass the filter"),
        (GOOD, {"filter": "n > 3"}, "filter must be"),
    ],
    ids=range(11),
)
def test_bad_input_is_named(tmp_path, data, options, message):
    with pytest.raises(tb.Error, match=message):
        from_parquet(make_tree(tmp_path, {"a.parquet": data}), **options)


@pytest.mark.usefixtures("_either_way")
def test_a_damaged_page_names_its_row_group(tmp_path):
    data = bytearray(parquet({"n": range(999)}, compression="none", write_page_checksum=True))
    data[500] ^= 1
    with pytest.raises(tb.DataError, match=r"at byte 4 of .*a.parquet cannot be decoded.*CRC"):
        from_parquet(make_tree(tmp_path, {"a.parquet": data}))[0]


def test_the_cache_tells_columns_apart(tmp_path):
    path = make_tree(tmp_path / "d", {"a": parquet({"x": [1], "y": [2]})})
    for name, value in {"x": 1, "y": 2}.items():
        cached = tb.CachedDataset(from_parquet(path, columns=[name]), tmp_path / "cache")
        assert cached[0] == {name: value}


def test_a_row_is_on_one_side_of_a_split_whatever_the_filter(tmp_path):
    make_tree(tmp_path, files_of("parquet", [100], group=10))
    whole, late = (
        from_parquet(tmp_path, filter=f).split(0.5, 0.5)[0] for f in (None, field("n") > 44)
    )
    assert list(late) == [row for row in whole if row["n"] > 44]


def test_the_command_saves_indexes(tmp_path):
    make_tree(tmp_path, files_of("parquet", [9]) | {"a.bin": bytes(24)})
    for source, options, first in [
        ("corpus", ["--parquet", "--column", "n"], "{'n': 0}"),
        ("a.bin", ["--tokens", "3", "--dtype", "uint32"], "tensor([0, 0, 0])"),
    ]:
        arguments = ["index", str(tmp_path / source), "-o", str(tmp_path / "index"), *options]
        assert CliRunner().invoke(app, arguments).exit_code == 0
        assert repr(tb.ObjectDataset.from_manifest(tmp_path / "index")[0]) == first
