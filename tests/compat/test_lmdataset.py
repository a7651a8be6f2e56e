import pickle

import lmdb
import pytest
from PIL import Image
from torch.utils.data import DataLoader

import torchbucket as tb
from torchbucket.compat.LMDataset import LMDataset
from torchbucket.data.cache import cache_files


@pytest.fixture(autouse=True)
def _however_full_the_disk_is(monkeypatch):
    monkeypatch.setattr("torchbucket.data.cache._filler._MOST_LEFT_FREE", 0)


class Pictures:
    classes = ("a", "b")

    def __init__(self, shade=0):
        self.shade = shade

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return Image.new("L", (2, 2), self.shade), range(300)[index]


def flatten(sample):
    return sample[0].getpixel((0, 0)), sample[1]


def expected(shade=0):
    return [(shade, index) for index in range(300)]


def write_old_cache(root, indices):
    (root / ".LMDB").mkdir()
    with (
        lmdb.open(str(root / ".LMDB/train.mdb"), subdir=False) as old,
        old.begin(write=True) as txn,
    ):
        for index in indices:
            txn.put(index.to_bytes(4, "little"), pickle.dumps(Pictures()[index]))


def test_builds_at_once_and_has_none_of_the_old_faults(home):
    first = LMDataset(Pictures(), "~/c", "train", flatten, desc=None)
    LMDataset(Pictures(9), home / "c", "valid")
    assert [(x, y) for x, y in LMDataset(None, "~/c", "train", flatten)] == expected()
    assert (first.classes, len(first), pickle.loads(pickle.dumps(first))[-1]) == (
        ("a", "b"),
        300,
        (0, 299),
    )
    assert list(LMDataset(Pictures(7), "~/c", "train", flatten)) == expected(7)
    with pytest.raises(IndexError):
        first[300]


def test_reads_the_caches_that_users_have(tmp_path):
    write_old_cache(tmp_path, range(300))
    for source in (Pictures(), None):
        dataset = LMDataset(source, tmp_path, "train", flatten)
        assert list(pickle.loads(pickle.dumps(dataset))) == expected()
        assert next(iter(DataLoader(dataset, 300, num_workers=1, collate_fn=list))) == expected()
    assert cache_files(tmp_path) == []
    with pytest.warns(UserWarning, match="is not the dataset's"):
        assert list(LMDataset(Pictures(7), tmp_path, "train", flatten)) == expected(7)


@pytest.mark.parametrize("indices", [[], [0, 1, 5]])
def test_a_killed_old_build_is_not_taken_for_a_cache(tmp_path, indices):
    write_old_cache(tmp_path, indices)
    with pytest.raises(tb.DataError, match="not built to its end"):
        LMDataset(None, tmp_path, "train")
    with pytest.warns(UserWarning, match="not built to its end"):
        assert list(LMDataset(Pictures(), tmp_path, "train", flatten)) == expected()
