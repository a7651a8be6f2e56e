import pickle

import pytest
from torch.utils.data import DataLoader

import torchbucket as tb
from data.formats.records import Blocks, blocks_of
from support import FIXTURES, logged, make_tree

FILES = {
    "d/a.blocks": blocks_of(range(40), [], range(40, 50)),
    "d/b.blocks": blocks_of(*([n] for n in range(50, 60)), range(60, 100)),
    "d/c.blocks": b"",
    "d/notes.txt": b"not blocks",
}


def numbers(rows):
    return [row["n"] for row in rows]


def epoch(loader):
    return [n for batch in loader for n in batch["n"].tolist()]


@pytest.fixture
def dataset(server, config):
    server.put(FILES)
    dataset = tb.ObjectDataset.from_format("s3://bucket/d", Blocks(), config=config)
    server.take_log()
    return dataset


def test_rows_come_in_order_and_a_chunk_is_fetched_once(server, dataset):
    assert numbers(dataset[index] for index in range(50)) == [*range(50)]
    assert len(logged(server, "get")) == 2
    assert numbers(dataset) == [*range(100)]
    assert dataset[-1] == {"n": 99, "file": "b.blocks"}
    server.take_log()
    assert sorted(epoch(tb.Loader(dataset, 8, shuffle=True))) == [*range(100)]
    assert len(logged(server, "get")) <= 13
    assert numbers(pickle.loads(pickle.dumps(dataset))) == [*range(100)]


def test_a_row_that_is_changed_comes_fresh_the_next_time(dataset):
    dataset.transform = lambda row: row.pop("n")
    assert dataset.__getitems__([3, 3, 4, 3]) == [3, 3, 4, 3]
    assert [dataset[3], dataset[3]] == [3, 3]


def test_it_resumes_with_other_workers_and_streams(dataset):
    loader = tb.Loader(dataset, 8, shuffle=True, block_size=4)
    whole = epoch(loader)
    loader.set_epoch(0)
    batches = iter(loader)
    seen = epoch([next(batches), next(batches)])
    options = {"num_workers": 2, "multiprocessing_context": "spawn"}
    resumed = tb.Loader(dataset, 8, shuffle=True, block_size=4, **options)
    resumed.load_state_dict(loader.state_dict())
    assert seen + epoch(resumed) == whole
    stream = tb.ObjectStream(dataset, shuffle=True)
    assert sorted(epoch(DataLoader(stream, 8, num_workers=2))) == [*range(100)]


def test_a_split_stays_when_a_file_comes_and_is_saved(server, config, dataset, tmp_path):
    train, valid = dataset.split(0.7, 0.3)
    assert sorted(numbers(train) + numbers(valid)) == [*range(100)]
    assert train.fingerprint() != valid.fingerprint() != dataset.fingerprint()
    server.put({"d/0.blocks": blocks_of(range(100, 120))})
    more = tb.ObjectDataset.from_format("s3://bucket/d", Blocks(), config=config)
    assert [n for n in numbers(more.split(0.7, 0.3)[1]) if n < 100] == numbers(valid)
    part = valid.split(0.5, 0.5)[0]
    part.save_manifest(tmp_path / "m")
    again = tb.ObjectDataset.from_manifest(tmp_path / "m", format=Blocks(), config=config)
    assert set(numbers(valid)) > set(numbers(again)) == set(numbers(part))
    with pytest.raises(tb.ConfigError, match="has the format 'blocks'"):
        tb.ObjectDataset.from_manifest(tmp_path / "m", config=config)


def test_the_index_and_the_cache_follow_the_formats_code(server, config, dataset, tmp_path):
    class First(Blocks):
        def find_chunks(self, file):
            return list(super().find_chunks(file))[:1]

    assert len(tb.ObjectDataset.from_format("s3://bucket/d", Blocks(), config=config)) == 100
    assert logged(server, "get") == []
    assert len(tb.ObjectDataset.from_format("s3://bucket/d", First(), config=config)) == 41
    for scale in (1, 2):
        scaled = tb.ObjectDataset.from_format("s3://bucket/d", Blocks(scale), config=config)
        cached = tb.CachedDataset(scaled, tmp_path / "cache", min_free_bytes=0)
        assert numbers(cached) == [n * scale for n in range(100)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (blocks_of([1, 2])[:-1], r"a.blocks cannot be read as blocks: .*bytes 4 to 12.* has 11"),
        (blocks_of([1]) + b"\1", "a.blocks cannot be read as blocks: error: unpack"),
        (blocks_of([]), "a.blocks has no samples as blocks"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, data, message):
    make_tree(tmp_path, {"a.blocks": data})
    with pytest.raises(tb.DataError, match=message):
        tb.ObjectDataset.from_format(tmp_path, Blocks())


def test_a_chunk_that_does_not_decode_is_a_bad_sample(tmp_path):
    class Short(Blocks):
        def decode(self, data, chunk):
            return super().decode(data, chunk)[:4]

    make_tree(tmp_path, {"a.blocks": blocks_of(range(5), range(4), range(4), range(4))})
    dataset = tb.ObjectDataset.from_format(tmp_path, Short())
    with pytest.raises(tb.DataError, match=r"byte 4 of .*a.blocks .*has 4 rows.* says 5"):
        dataset[0]
    with pytest.warns(UserWarning, match="replaced a bad sample"):
        assert len(epoch(tb.Loader(dataset, 4, max_bad_samples=5))) == 17
    dataset.transform = lambda row: row["m"]
    with pytest.raises(tb.SampleError, match=r"a.blocks:6: KeyError"):
        dataset[6]


@pytest.mark.parametrize(
    "format", [Blocks, "lines", tb.Format(), type("Named", (Blocks,), {"name": "lines"})()]
)
def test_what_is_no_format(tmp_path, format):
    with pytest.raises(tb.ConfigError, match=r"instance of a subclass|needs a `name`"):
        tb.ObjectDataset.from_format(tmp_path, format)


def test_manifests_of_version_2_open(server, config):
    server.put({"d/a.blocks": blocks_of([1, 2], [3]), "d/a.txt": b"a\r\nbb\r\n\r\nc"})
    open_ = tb.ObjectDataset.from_manifest
    blocks = open_(FIXTURES / "shapes-v2/blocks.manifest", format=Blocks(), config=config)
    assert numbers(blocks) == [1, 3]
    lines = open_(FIXTURES / "shapes-v2/lines.manifest", config=config)
    assert [(line.uri[-1], line.read()) for line in lines] == [
        ("1", b"a"),
        ("2", b"bb"),
        ("4", b"c"),
    ]
