import json
import time
from itertools import islice

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torchbucket as tb
from samples import number, number_with_draws, numbered
from support import FIXTURES, logged


@pytest.fixture
def make(server, config):
    server.put(numbered(23))

    def make(transform=number, **options):
        return tb.ObjectStream.from_prefix(
            "bos://bucket/d", transform=transform, config=config, **options
        )

    return make


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    ("tail", "lengths"), [("pad", [8] * 3), ("drop", [7] * 3), ("exact", [8, 8, 7])]
)
def test_shards_over_ranks_and_workers(make, monkeypatch, num_workers, tail, lengths):
    stream, seen = make(shuffle=True, tail=tail), []
    monkeypatch.setenv("WORLD_SIZE", "3")  # after the stream was made
    for rank, length in enumerate(lengths):
        monkeypatch.setenv("RANK", str(rank))
        samples = list(DataLoader(stream, None, num_workers=num_workers))
        assert len(samples) == len(stream) == length
        seen += samples
    assert len(set(seen)) == min(23, len(seen))


def test_reads_ahead(make, server):
    stream = make()
    server.configure(latency_s=0.3)
    assert list(stream) == list(range(23))
    assert max(request.concurrent for request in logged(server, "get")) > 16


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers_with_the_loaders_order(make, method):
    stream = make(number_with_draws, shuffle=True, seed=3)
    loader = tb.Loader(stream.dataset, 23, shuffle=True, seed=3, collate_fn=list)
    persistent = DataLoader(
        stream, None, num_workers=2, persistent_workers=True, multiprocessing_context=method
    )
    for epoch in range(3):
        stream.set_epoch(epoch)
        assert [list(map(tuple, persistent))] == list(loader)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("stop", [0, 1, 3, 6])
def test_resume_under_stateful_dataloader(make, num_workers, stop):
    def start():
        stream = make(number_with_draws, shuffle=True)
        return stream, StatefulDataLoader(stream, 4, num_workers=num_workers, collate_fn=list)

    stream, loader = start()
    expected = []
    for epoch in (1, 2):
        stream.set_epoch(epoch)
        expected += loader

    stream, loader = start()
    stream.set_epoch(1)
    found = list(islice(loader, stop))
    state = loader.state_dict()
    stream, loader = start()
    loader.load_state_dict(state)
    for epoch in (1, 2):
        stream.set_epoch(epoch)
        found += loader
    assert found == expected


def epochs_of(make, count):
    """As the loader has them, which with two workers and single samples is the stream's order."""
    loader = tb.Loader(make(number_with_draws).dataset, 23, shuffle=True, collate_fn=list)
    return [batch for _ in range(count) for batch in loader]


def one_pass(loader):
    return list(map(tuple, loader))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn"},
    ],
    ids=["no workers", "new workers", "persistent", "spawned"],
)
def test_each_pass_is_the_next_epoch(make, options):
    stream, epochs = make(number_with_draws, shuffle=True), epochs_of(make, 7)
    loader = DataLoader(stream, None, **options)
    assert [one_pass(loader), one_pass(loader)] == epochs[:2]
    if "multiprocessing_context" not in options:  # each pass takes seconds
        assert one_pass(islice(loader, 3)) == epochs[2][:3]
        assert one_pass(loader) == epochs[3]
        stream.set_epoch(5)
        assert [one_pass(loader), one_pass(loader)] == epochs[5:]


def test_passes_are_counted_through_other_loaders_and_equal_seeds(make):
    stream, passes = make(number_with_draws, shuffle=True), []
    for num_workers in (2, 2, 0, 1, 2):
        torch.manual_seed(0)
        passes.append(one_pass(DataLoader(stream, None, num_workers=num_workers)))
    assert passes == epochs_of(make, 5)


def start_late(worker):
    time.sleep(0.5 * worker)


def test_a_worker_that_starts_after_a_peek_agrees_with_the_others(make):
    stream = make(number_with_draws, shuffle=True)
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": start_late}
    loader = DataLoader(stream, None, **options)
    next(iter(loader))
    stream.set_epoch(0)
    assert [one_pass(loader), one_pass(loader)] == epochs_of(make, 2)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_workers_agree_after_only_some_have_reached_a_wrapped_stream(make, persistent, sets_epoch):
    streams = [make(shuffle=True), make(shuffle=True)]
    options = {"num_workers": 2, "prefetch_factor": 1, "persistent_workers": persistent}
    loader, passes = DataLoader(ChainDataset(streams), None, **options), []
    list(islice(loader, 22))  # the worker with 11 samples is asked for its 12th
    for epoch in range(1, 4):
        for stream in streams * sets_epoch:
            stream.set_epoch(epoch)
        passes.append(tuple(loader))
        assert sorted(passes[-1]) == sorted([*range(23)] * 2)
    assert len(set(passes)) == (3 if sets_epoch or not persistent else 1)


def test_an_earlier_epoch_that_was_chosen_does_not_follow_a_resumed_one(make):
    stream, resumed = (make(number_with_draws, shuffle=True) for _ in range(2))
    list(stream), next(iter(stream))
    resumed.set_epoch(0)
    resumed.load_state_dict(stream.state_dict())
    _, second, third = epochs_of(make, 3)
    assert [list(resumed), list(resumed)] == [second[1:], third]


def test_ranks_that_share_a_stream_count_their_own_passes(make, monkeypatch):
    stream = make(shuffle=True, tail="exact")
    monkeypatch.setenv("WORLD_SIZE", "2")
    epochs = [[], []]
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        for samples in epochs:
            samples += stream
    assert epochs[0] != epochs[1]
    assert list(map(sorted, epochs)) == [list(range(23))] * 2


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("stop", [2, 99])
def test_a_resumed_stream_goes_on_to_later_epochs_by_itself(make, num_workers, stop):
    def start():
        stream = make(number_with_draws, shuffle=True)
        return StatefulDataLoader(stream, None, num_workers=num_workers)

    first, second = start(), start()
    found = one_pass(first) + one_pass(islice(first, stop))
    second.load_state_dict(first.state_dict())
    while len(found) < 4 * 23:
        found += one_pass(second)
    assert found == [sample for epoch in epochs_of(make, 4) for sample in epoch]


def test_resume_skips_without_fetching_and_refuses_other_ranks(make, server):
    samples = iter(stream := make())
    list(islice(samples, 20))
    (resumed := make()).load_state_dict(stream.state_dict())
    list(samples)  # so that none of its requests is still on its way
    server.take_log()
    assert list(resumed) == [20, 21, 22]
    assert len(logged(server, "get")) == 3
    with pytest.raises(tb.DataError, match="world_size: 1 then, 2 now"):
        make(rank=0, world_size=2).load_state_dict(stream.state_dict())


def test_bad_samples(make, server):
    server.put({"d/00004": b"x"})
    with pytest.raises(tb.SampleError, match="d/00004"):
        list(make())
    with pytest.warns(UserWarning, match="d/00004"):
        assert len(list(make(max_bad_samples=2))) == 23


@pytest.mark.filterwarnings("ignore:replaced a bad sample")
def test_a_bad_sample_counts_once_across_a_resume(make, server):
    server.put({"d/00004": b"x"})
    stream, resumed = make(max_bad_samples=1), make(max_bad_samples=1)
    first = list(islice(stream, 2))
    resumed.load_state_dict(stream.state_dict())
    assert first + list(resumed) == list(make(max_bad_samples=1))


def test_state_that_is_loaded_outside_the_workers_is_refused(make):
    stream = make()
    stream.load_state_dict(stream.state_dict())
    with pytest.raises(tb.ConfigError, match="StatefulDataLoader"):
        list(DataLoader(stream, num_workers=1))


def test_version_1_of_the_state(make):
    stream = make(shuffle=True, seed=3)
    stream.load_state_dict(json.loads((FIXTURES / "stream-state-v1.json").read_text()))
    assert list(stream) == [22, 11, 18, 16, 8]
