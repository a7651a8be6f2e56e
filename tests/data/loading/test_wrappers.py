"""Users' own classes around our datasets."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import torchbucket as tb
from samples import draws, number, numbered
from support import logged, run_python, script
from torchbucket.data.loading._fetch import Fetcher

SIZE, BATCH = 512, 32
SHUFFLED = random.Random(0).sample(range(SIZE), SIZE)


class Wrapper:
    def __init__(self, dataset, length=None, **attributes):
        self.dataset, self.length, self.calls = dataset, length or len(dataset), []
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls.append(index)
        return self.dataset[self.inner(index)]

    def inner(self, index):
        return index


class Chosen(Wrapper):
    def inner(self, index):
        return self.rows[index]


class Repeated(Wrapper):
    def inner(self, index):
        return index % len(self.dataset)


class Sliced(Wrapper):
    def inner(self, index):
        return self.start + index


class Joined(Wrapper):
    def __getitem__(self, index):
        first, second = self.dataset
        return first[index] if index < len(first) else second[index - len(first)]


class Forwarding(Wrapper):
    def __getitem__(self, index):
        return -self.dataset[index]

    def __getattr__(self, name):
        return getattr(self.__dict__["dataset"], name)


WRAPPERS = {
    "same index": lambda d: Wrapper(d, labels=[n % 3 for n in range(SIZE)]),
    "list": lambda d: Chosen(d, 200, labels=[0] * 200, rows=SHUFFLED[:200]),
    "array": lambda d: Chosen(d, 200, rows=np.array(SHUFFLED[:200])),
    "permutation": lambda d: Chosen(d, rows=torch.tensor(SHUFFLED)),
    "repeated": lambda d: Repeated(d, 2 * SIZE),
    "sliced": lambda d: Sliced(d, 256, start=100),
    "joined": lambda d: Joined(d.split(0.5, 0.5), SIZE),
    "nested": lambda d: Wrapper(Subset(Chosen(Wrapper(d), 300, rows=SHUFFLED[:300]), range(200))),
    "concatenated": lambda d: ConcatDataset([Wrapper(part) for part in d.split(0.5, 0.5)]),
    "forwarding": Forwarding,
}


@pytest.fixture
def dataset(server, config):
    server.put(numbered(SIZE))
    return tb.ObjectDataset.from_prefix("s3://bucket/d", transform=number, config=config)


@pytest.fixture
def serial_reads(monkeypatch):
    """The rows that were fetched only when they were wanted."""
    rows, fetch_now = [], Fetcher._fetch_now
    monkeypatch.setattr(Fetcher, "_fetch_now", lambda f, row: rows.append(row) or fetch_now(f, row))
    return rows


def values(loader):
    return [n for batch in loader for n in batch.tolist()]


@pytest.mark.filterwarnings("ignore:.*one object at a time")
@pytest.mark.parametrize("loader", [tb.Loader, DataLoader])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_without_prefetch_is_read_ahead(server, dataset, serial_reads, kind, loader):
    wrapper = WRAPPERS[kind](dataset)
    expected = [wrapper[index] for index in range(len(wrapper))]
    serial_reads.clear()
    vars(wrapper).get("calls", []).clear()
    server.take_log()
    assert values(loader(wrapper, batch_size=BATCH)) == expected
    wrong_guesses = {"permutation": 1, "sliced": 1}.get(kind, 0)
    assert len(serial_reads) <= wrong_guesses * BATCH
    assert len(logged(server, "get")) <= len(expected) + wrong_guesses * BATCH


def test_the_loader_reads_beyond_a_wrappers_batch_and_calls_it_once_a_sample(server, dataset):
    server.configure(latency_s=0.2)
    assert values(tb.Loader(wrapper := Wrapper(dataset), BATCH)) == wrapper.calls == [*range(SIZE)]
    assert max(request.concurrent for request in logged(server, "get")) > 2 * BATCH


@pytest.mark.parametrize("loader", [tb.Loader, DataLoader])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_wrapper_is_read_concurrently_in_workers(server, dataset, loader, method):
    server.configure(latency_s=0.1)
    wrapped = ConcatDataset([Subset(dataset, range(64))])
    wrapped = Wrapper(wrapped) if method == "fork" else wrapped  # spawn cannot import this file
    batches = loader(wrapped, batch_size=BATCH, num_workers=1, multiprocessing_context=method)
    assert values(batches) == [*range(64)]
    assert max(request.concurrent for request in logged(server, "get")) > BATCH // 2


def test_a_cache_fills_concurrently_through_a_wrapper(dataset, serial_reads, tmp_path):
    cached = tb.CachedDataset(Wrapper(dataset), tmp_path, min_free_bytes=0)
    assert values(tb.Loader(cached, BATCH)) == [*range(SIZE)]
    assert cached.is_complete
    assert serial_reads == []


def test_what_cannot_be_guessed_wastes_little_and_gets_one_warning(server):
    server.put(numbered(2000))
    source = """
        import warnings, torchbucket as tb
        from samples import number
        warnings.filterwarnings("always", message=".*one object at a time")
        class Backwards:
            def __init__(self, dataset): self.dataset = dataset
            def __len__(self): return len(self.dataset)
            def __getitem__(self, index): return self.dataset[-1 - index]
        class Mended(Backwards):
            def prefetch(self, indices): tb.prefetch(self.dataset, [-1 - i for i in indices])
        dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=number)
        for kind in (Mended, Backwards, Backwards):
            loader = tb.Loader(kind(dataset), 20, num_workers=2)
            print(kind.__name__, sum(batch.sum().item() for batch in loader), flush=True)
    """
    before, after = run_python(script(source), server).split("Mended 1999000")
    assert "one object at a time" not in before
    assert after.count("one object at a time") == 1
    assert after.count("Backwards 1999000") == 2
    assert len(logged(server, "get")) < 2000 + 2 * 2000 * 1.25


@pytest.mark.parametrize("loader", [tb.Loader, DataLoader])
@pytest.mark.parametrize("outer", ["none", "subset", "stack"])
def test_a_forwarded_getitems_does_not_skip_the_wrapper(dataset, loader, outer):
    wrapper = Forwarding(dataset, 8)
    if outer == "subset":
        wrapper = Subset(wrapper, range(8))
    elif outer == "stack":
        if not hasattr(torch.utils.data, "StackDataset"):
            pytest.skip("new in PyTorch 2.1")
        wrapper = torch.utils.data.StackDataset(wrapper)
    batches = [b[0] if outer == "stack" else b for b in loader(wrapper, batch_size=4)]
    assert values(batches) == [-n for n in range(8)]


class ByBatch(Wrapper):
    def __getitem__(self, index):
        return self.dataset[index], "alone", *(draws() if index >= self.random_from else ())

    def __getitems__(self, indices):
        found = zip(indices, self.dataset.__getitems__(indices), strict=True)
        return [(n, "together", *(draws() if i >= self.random_from else ())) for i, n in found]

    def prefetch(self, indices):
        tb.prefetch(self.dataset, indices)


def test_getitems_beside_prefetch_is_used_while_nothing_is_drawn(dataset):
    def read(kind):
        batches = tb.Loader(kind(dataset, 12, random_from=8), 4, collate_fn=list)
        return [sample for batch in batches for sample in batch]

    found, alone = read(ByBatch), read(type("Alone", (ByBatch,), {"__getitems__": None}))
    assert [sample[1] for sample in found[4:8]] == ["together"] * 4
    assert found[8:] == alone[8:]
    batches = DataLoader(ByBatch(dataset, 4, random_from=8), 4, collate_fn=list)
    assert list(batches) == [[(n, "together") for n in range(4)]]


def test_other_datasets_are_left_alone_under_torchs_loader():
    class Foreign(TensorDataset):
        def prefetch(self, count):
            raise AssertionError("this means something else")

    assert [b[0].tolist() for b in DataLoader(Foreign(torch.arange(3)), 2)] == [[0, 1], [2]]


def test_keys_that_are_no_numbers_work_under_torchs_loader(dataset):
    wrapper = Chosen(dataset, rows={"a": 5, "b": 7})
    assert values(DataLoader(wrapper, batch_sampler=[["b", "a"]])) == [7, 5]
