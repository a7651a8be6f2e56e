import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset

import torchbucket as tb
from archives import tarred
from samples import number, numbered
from support import make_tree
from torchbucket.data.order._splits import rows_by_name, rows_by_position


def test_the_splits_are_pinned():
    assert rows_by_name("abcdefghij", (0.7, 0.3), 0)[1].tolist() == [3, 8]
    assert rows_by_position(10, (0.7, 0.3), 0)[1].tolist() == [5, 6, 8]


@settings(max_examples=30)
@given(st.sets(st.integers(0, 999), min_size=200), st.integers(0, 9))
def test_no_sample_moves_when_others_come_or_go(kept, seed):
    def sides(numbers):
        parts = rows_by_name(map(str, numbers), (0.5, 0.3, 0.2), seed)
        return {numbers[row]: side for side, rows in enumerate(parts) for row in rows}

    assert sides(sorted(kept)).items() <= sides(range(1000)).items()


def dataset_of(shape, root, folders):
    """Each sample is a number, and each folder has forty."""
    files = {f"{f}/{n}": b"%d" % (40 * f + n) for f in folders for n in range(40)}
    if shape == "objects":
        return tb.ObjectDataset.from_prefix(make_tree(root, files), transform=number)
    if shape == "table":
        make_tree(root, files | {"t.csv": "\n".join(["path", *files]).encode()})
        read = lambda row: number(row["path"])  # noqa: E731
        return tb.ObjectDataset.from_table(root / "t.csv", files="path", transform=read)
    own = {f: {k: v for k, v in files.items() if k.startswith(f"{f}/")} for f in folders}
    if shape == "lines":
        make_tree(root, {f"{f}/a.txt": b"\n".join(own[f].values()) for f in folders})
        return tb.ObjectDataset.from_lines(root, transform=number)
    make_tree(root, {f"{f}/a.tar": tarred(own[f]) for f in folders})
    return tb.ObjectDataset.from_archive(root / "*/*.tar", by_stem=False, transform=number)


@pytest.mark.parametrize("shape", ["objects", "table", "lines", "archive"])
def test_a_split_holds_when_data_is_moved_and_grows(tmp_path, shape):
    first = set(dataset_of(shape, tmp_path / "a", [1]).split(0.7, 0.3)[1])
    later = set(dataset_of(shape, tmp_path / "b", [0, 1, 2]).split(0.7, 0.3)[1])
    assert first == later & set(range(40, 80))
    assert 20 < len(later) < 52


@pytest.fixture
def data(tmp_path):
    return tb.ObjectDataset.from_prefix(make_tree(tmp_path, numbered(200)) / "d", transform=number)


def test_counts_are_exact_and_no_part_is_empty(data):
    parts = data.split(150, 49, 1)
    assert list(map(len, parts)) == [150, 49, 1]
    assert sorted(n for part in parts for n in part) == list(range(200))
    with pytest.raises(tb.ConfigError, match="counts that add up to 200"):
        data.split(150, 49)
    with pytest.raises(tb.ConfigError, match="leaves a part empty"):
        data.split(0.9999, 0.0001)


def test_a_part_splits_again_also_from_its_manifest(data, tmp_path):
    rest = data.split(0.5, 0.5)[1]
    halves = list(map(list, rest.split(0.5, 0.5)))
    assert min(map(len, halves)) > 30
    rest.save_manifest(tmp_path / "rest")
    saved = tb.ObjectDataset.from_manifest(tmp_path / "rest", transform=number)
    assert list(map(list, saved.split(0.5, 0.5))) == halves


class Wrapper:
    def __init__(self, base):
        self.base = base

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.base[index]


def of_version_1(source):
    return {k: v for k, v in source.state_dict().items() if k not in ("samples", "by_position")}


@pytest.mark.parametrize("kind", ["cache", "wrapper"])
def test_a_state_from_a_split_by_position_goes_on_with_it(data, tmp_path, kind):
    def parts(**options):
        """The script lists its folder twice and copies a part, as for other transforms."""
        again = tb.ObjectDataset.from_prefix(tmp_path / "d", transform=number)
        rest = again.split(0.8, 0.2, seed=1, **options)[1].split(0.5, 0.5, **options)
        parts = data.split(0.8, 0.2, seed=1, **options)[0], rest[0], copy.deepcopy(rest[1])
        cache = functools.partial(tb.CachedDataset, root=tmp_path / "cache", min_free_bytes=0)
        return list(map(cache if kind == "cache" else Wrapper, parts))

    old, new = parts(by="position"), parts()
    batches = iter(loader := tb.Loader(old[0], 50, shuffle=True))
    next(batches)
    assert list(new[1]) != list(old[1])
    (resumed := tb.Loader(new[0], 50, shuffle=True)).load_state_dict(of_version_1(loader))
    assert resumed.state_dict()["by_position"]
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))
    assert list(map(list, new)) == list(map(list, old)) == list(map(list, parts()))


def test_a_split_by_position_is_followed_or_named(data):
    old, new = data.split(0.8, 0.2, by="position")[0], data.split(0.8, 0.2)[0]
    for wrap in (lambda part: part + part, lambda part: Subset(part, range(9))):
        with pytest.raises(tb.DataError, match='pass by="position"'):
            tb.Loader(wrap(new), 1).load_state_dict(of_version_1(tb.Loader(wrap(old), 1)))
    with pytest.raises(tb.DataError, match="it had 160 samples, and has 200 now"):
        tb.Loader(data, 1).load_state_dict(tb.Loader(old, 1).state_dict())
    (stream := tb.ObjectStream(new)).load_state_dict(of_version_1(tb.ObjectStream(old)))
    assert list(stream) == list(old)
