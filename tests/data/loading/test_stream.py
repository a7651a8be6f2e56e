import json
from itertools import islice

import pytest
from torch.utils.data import DataLoader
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
