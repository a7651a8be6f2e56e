import pytest
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder

import torchbucket as tb
from support import make_tree


def named(item):
    return item.read().decode(), item.label


@pytest.fixture
def folder(tmp_path):
    def make(*classes, **options):
        root = make_tree(tmp_path / "+".join(classes), {f"{c}/1.txt": c.encode() for c in classes})
        return tb.ObjectDataset.from_prefix(root, transform=named, **options)

    return make


def assert_labelled_by_name(dataset, classes):
    assert dataset.classes == classes
    assert [classes[label] for _, label in dataset] == [name for name, _ in dataset]


def test_classes_are_joined_by_name(folder, tmp_path):
    a, b, c = folder("daisy", "rose"), folder("sunflower", "tulip"), folder("aster", "rose")
    assert_labelled_by_name(b + a, ["daisy", "rose", "sunflower", "tulip"])
    assert_labelled_by_name(
        a + b + Subset(c, [1]), ["aster", "daisy", "rose", "sunflower", "tulip"]
    )
    cached = tb.CachedDataset(b, tmp_path / "cache", min_free_bytes=0)
    cached.build(num_workers=0)
    assert_labelled_by_name(cached + a, ["daisy", "rose", "sunflower", "tulip"])
    assert list(b) == list(cached) == [("sunflower", 0), ("tulip", 1)]
    assert tb.Task("t", train=a + b, loss=print).classes == (a + b).classes


def test_a_given_order_of_classes_is_kept(folder):
    given = folder("daisy", "rose", classes=["rose", "daisy"])
    assert_labelled_by_name(folder("daisy") + given, ["rose", "daisy"])
    assert_labelled_by_name(given + folder("aster"), ["rose", "daisy", "aster"])


def test_other_datasets_keep_their_labels_or_are_refused(folder):
    def theirs(*classes):
        root = folder(*classes)._manifest.root
        return DatasetFolder(root, lambda path: path.split("/")[-2], (".txt",))

    assert_labelled_by_name(folder("aster") + theirs("rose", "tulip"), ["rose", "tulip", "aster"])
    with pytest.raises(tb.ConfigError, match="number their classes differently"):
        folder("aster") + theirs("rose") + theirs("tulip")
    with pytest.warns(UserWarning, match=r"same labels to different classes.*`a \+ b`"):
        tb.Loader(ConcatDataset([folder("aster"), folder("rose")]), 1)


def test_classes_that_differ_in_case_or_spaces_are_named(folder):
    with pytest.raises(tb.ConfigError, match=r"'rose' and the other 'Rose '.* case or spaces"):
        folder("rose") + folder("Rose ")
    with pytest.raises(tb.ConfigError, match=r"'Rose' where 'rose' is expected.* case or spaces"):
        folder("Rose", classes=["daisy", "rose"])
    with pytest.warns(UserWarning, match="'Rose' and 'rose', which differ only in case"):
        folder("rose", "Rose")
