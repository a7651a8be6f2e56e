import gc
import pickle
import warnings

import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import torchbucket as tb
from samples import number, numbered
from support import (
    KEYS,
    MIB,
    config_for,
    logged,
    make_tree,
    random_bytes,
    write,
)
from torchbucket.testing import Fault

JUNK = [
    ".DS_Store",
    "cat/.DS_Store",
    "cat/._1.jpg",
    "cat/Thumbs.db",
    "__MACOSX/cat/1.jpg",
    ".ipynb_checkpoints/1.jpg",
    "cat/.ipynb_checkpoints/1.jpg",
]


def relative(dataset, root):
    return [item.uri.removeprefix(root) for item in dataset]


def test_class_folders_are_the_same_on_every_store(backend):
    keys = ["README", "cat.old/1.png", "cat/1.JPG", "cat/deep/2.jpg", "zebra/1.jpg", "猫/1.jpg"]
    for key in [*reversed(keys), *JUNK]:
        write(f"{backend.root}pets/{key}", key.encode(), backend.config)
    write(f"{backend.root}pets_old/dog/1.jpg", b"", backend.config)
    dataset = tb.ObjectDataset.from_prefix(f"{backend.root}pets", config=backend.config)
    assert [item.read().decode() for item in dataset] == keys
    assert dataset.classes == ["cat", "cat.old", "zebra", "猫"]
    assert [item.label for item in dataset] == [None, 1, 0, 0, 2, 3]
    assert dataset.skipped == len(JUNK)
    assert dataset.fingerprint() == "8c915026848f6ff9ad4d0191847de84c"


def test_patterns_and_folder_markers(server, config):
    keys = ["a/1.JPG", "a/2.txt", "b/3.jpeg", "top.jpg", "tmp/4.jpg", "a/.5.jpg"]
    server.put({f"d/{key}": b"" for key in [*keys, "", "a/", "empty/", "old_$folder$"]})

    def select(**options):
        dataset = tb.ObjectDataset.from_prefix("bos://bucket/d/", config=config, **options)
        return relative(dataset, "bos://bucket/d/"), dataset.classes, dataset.skipped

    assert select(include=["**/*.jpg", "*.jpeg"], exclude="tmp/") == (
        ["a/1.JPG", "b/3.jpeg", "top.jpg"],
        ["a", "b"],
        3,
    )
    assert select(include="*.{jpg,jpeg}", exclude="{tmp,b}/")[0] == ["a/1.JPG", "top.jpg"]
    with pytest.raises(tb.ConfigError, match="more than 1,000 alternatives"):
        select(include="{a,b}" * 40)
    assert select(hidden=True) == (sorted(keys), ["a", "b", "tmp"], 0)
    with pytest.raises(tb.DataError, match="all 6 objects"):
        select(include="*.png")


def test_empty_prefix_is_an_error(backend):
    with pytest.raises(tb.NotFoundError, match="nothing/ is empty"):
        tb.ObjectDataset.from_prefix(f"{backend.root}nothing", config=backend.config)


def test_given_classes_keep_labels_aligned(server, config):
    server.put({"valid/dog/1": b""})
    dataset = tb.ObjectDataset.from_prefix(
        "s3://bucket/valid", classes=["cat", "dog"], config=config
    )
    assert dataset[0].label == 1
    with pytest.raises(tb.ConfigError, match="dog"):
        tb.ObjectDataset.from_prefix("s3://bucket/valid", classes=["cat"], config=config)


def test_from_objects_keeps_the_order_across_stores(server, config, tmp_path):
    server.put({"x/b": b"1", "x/a": b"2"})
    server.put({"c": b"3"}, bucket="other")
    write(tmp_path / "file", b"4")
    uris = ["s3://bucket/x/b", "s3://bucket/x/a", "bos://other/c", tmp_path / "file"]
    for chosen, expected in [(uris, [1, 2, 3, 4]), (iter(uris[:2]), [1, 2]), (uris[3], [4])]:
        assert (
            list(tb.ObjectDataset.from_objects(chosen, transform=number, config=config)) == expected
        )
    with pytest.raises(tb.NotFoundError, match="x/none"):
        tb.ObjectDataset.from_objects(["s3://bucket/x/none"], config=config)


@pytest.mark.parametrize("size", [0, 100, 17 * MIB])
def test_items_are_files_that_pickle_without_keys(server, config, size):
    data = random_bytes(size)
    server.put({"d/c/k": data})
    item = tb.ObjectDataset.from_prefix("bos://bucket/d", config=config)[-1]
    item.seek(size // 2)
    pickled = pickle.dumps(item)
    assert KEYS.secret_access_key.encode() not in pickled
    for file in (item, pickle.loads(pickled)):
        assert isinstance(file, tb.Item)
        assert (file.bucket, file.key, file.size, file.label) == ("bucket", "d/c/k", size, 0)
        assert file.uri == "bos://bucket/d/c/k"
        assert file.read() == data[size // 2 :]


@pytest.mark.parametrize("loader", [tb.Loader, DataLoader])
def test_a_large_item_that_has_come_from_a_worker_and_is_gone_is_an_error(server, config, loader):
    server.put({"d/k": bytes(17 * MIB)})
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", config=config)
    server.delete("d/k")
    with pytest.raises(tb.NotFoundError, match="d/k"):
        [item.read() for (item,) in loader(dataset, 1, num_workers=1)]


def test_changed_or_deleted_object_is_named(server, config):
    server.put(numbered(3))
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", config=config)
    server.put({"d/00001": b"9"})
    server.delete("d/00002")
    with pytest.raises(tb.ChangedError, match="d/00001"):
        dataset[1]
    with pytest.raises(tb.NotFoundError, match="d/00002"):
        dataset[2]
    with pytest.raises(IndexError):
        dataset[3]
    again = tb.ObjectDataset.from_prefix("s3://bucket/d", config=config)
    assert [again.sample_id(i) == dataset.sample_id(i) for i in (0, 1)] == [True, False]


def test_split(server, config):
    server.put(numbered(100))
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=number, config=config)
    train, valid = map(list, dataset.split(0.95, 0.05, seed=1))
    assert valid == [22, 29, 74, 87]
    assert list(dataset.split(0.95, 0.05, seed=1, by="position")[1]) == [9, 39, 41, 54, 59]
    assert sorted(train + valid) == list(range(100))
    assert list(dataset.split(0.95, 0.05, seed=2)[1]) != valid
    with pytest.raises(tb.ConfigError, match="add up to 1"):
        dataset.split(0.5, 0.4)


WRAPPINGS = {
    "plain": lambda d: d,
    "random_split": lambda d: random_split(d, [len(d)])[0],
    "added": lambda d: d.split(0.5, 0.5)[0] + d.split(0.5, 0.5)[1],
    "nested": lambda d: Subset(ConcatDataset([Subset(d, range(50)), d]), range(50, 178)),
}


@pytest.mark.parametrize(
    ("wrapping", "loader"),
    [(name, kind) for name in WRAPPINGS for kind in (tb.Loader, DataLoader)],
)
def test_batches_are_fetched_concurrently(server, config, wrapping, loader):
    server.put(numbered(128))
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=number, config=config)
    server.configure(latency_s=0.3)
    batches = loader(WRAPPINGS[wrapping](dataset), batch_size=64, shuffle=True)
    assert sorted(n for batch in batches for n in batch.tolist()) == list(range(128))
    requests = logged(server, "get")
    assert len(requests) == 128
    assert max(request.concurrent for request in requests) > (64 if loader is tb.Loader else 32)


def test_reading_ahead_stays_within_the_budget(server):
    server.put(dict.fromkeys(numbered(100), bytes(MIB)))
    config = config_for(server, memory_budget_mib=16)
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", config=config)
    paused = iter(tb.Loader(dataset, batch_size=2))
    next(paused)
    assert 2 < len(logged(server, "get")) <= 2 + 8
    # A second reader is not starved by the first one's full share.
    server.configure(latency_s=0.1)
    dataset.__getitems__([1, 1, 2, 3])
    assert max(request.concurrent for request in logged(server, "get")) > 1


@pytest.mark.parametrize("enabled", [True, False])
def test_slow_requests_are_duplicated_within_three_percent(server, enabled):
    server.put(numbered(1000))
    config = config_for(server, duplicate_slow_requests=enabled)
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=number, config=config)
    # With duplicates, the first of these never answers in the test's lifetime.
    stuck = Fault("late", "get", key="00700", delay_s=1000 if enabled else 0)
    server.inject(stuck, Fault("late", "get", after=900, times=None, delay_s=1.5))
    gc.collect()  # ends the downloads that earlier tests left, which would be counted too
    before = tb.counters()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(dataset) == list(range(1000))
    used = tb.counters() - before
    assert used.retries == 0
    assert used.requests == 1000 + used.duplicate_requests
    assert 0 < used.duplicate_requests <= 30 if enabled else used.duplicate_requests == 0


def test_keys_that_expire_mid_epoch(server, home):
    def issue(name):
        server.set_credentials(name, "secret")
        write(home / ".baidubce/credentials", f"[Defaults]\nAk={name}\nSk=secret".encode())

    issue("old")
    server.put(numbered(3000))
    config = tb.StoreConfig(endpoint=server.endpoint)
    dataset = tb.ObjectDataset.from_prefix("bos://bucket/d", transform=number, config=config)
    batches = iter(tb.Loader(dataset, batch_size=50, num_workers=2))
    seen = next(batches).tolist()
    issue("new")
    server.set_credentials("old", "secret", expired=True)
    assert seen + [n for batch in batches for n in batch.tolist()] == list(range(3000))
    assert 400 in {request.status for request in logged(server, "get")}


@pytest.mark.parametrize("shape", ["prefix", "pairs"])
def test_a_saved_manifest_keeps_the_classes_that_were_given(tmp_path, shape):
    make_tree(tmp_path / "d", dict.fromkeys(["bee/1.a", "bee/1.b", "cat/1.a", "cat/1.b"], b"1"))
    options = {"classes": ["cat", "ant", "bee"], "transform": str}
    if shape == "prefix":
        dataset = tb.ObjectDataset.from_prefix(tmp_path / "d", include="*.a", **options)
    else:
        dataset = tb.ObjectDataset.from_pairs(tmp_path / "d", {"a": "*.a", "b": "*.b"}, **options)
    dataset.save_manifest(tmp_path / "m")
    again = tb.ObjectDataset.from_manifest(tmp_path / "m")
    assert again.classes == dataset.classes
    assert [(s["a"] if shape == "pairs" else s).label for s in again] == [2, 0]
    assert list(map(again.sample_id, range(2))) == list(map(dataset.sample_id, range(2)))
