import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset

import torchbucket as tb
from samples import RandomNumbers, draws, number, number_with_draws, numbered
from support import FIXTURES, TESTS, config_for, logged, run_python, script, started
from torchbucket.testing import Fault

EPOCHS = 2
tails = st.sampled_from(["pad", "drop", "exact"])


def loaders(size, world_size, **options):
    options = {"shuffle": "batch_order" not in options, "collate_fn": list, **options}
    return [
        tb.Loader(RandomNumbers(size), rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def rest_of(loader):
    for _ in range(loader.epoch, EPOCHS):
        yield from loader


def global_steps(ranks):
    """The remaining steps of lock-stepped ranks, each as one list of samples."""
    return [sum(parts, []) for parts in zip(*map(rest_of, ranks), strict=True)]


def stop_and_resume(make, stop, workers=(0, 0)):
    first = make(workers[0])
    before = list(islice(rest_of(first), stop))
    second = make(workers[1])
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return before + list(rest_of(second))


@given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 5), tails)
@example(0, 1, 1, "pad")
@example(1, 2, 4, "pad")
@example(2, 1, 3, "exact")
def test_ranks_share_an_epoch(size, batch_size, world_size, tail):
    ranks = loaders(size, world_size, batch_size=batch_size, tail=tail)
    epochs = [list(loader) for loader in ranks]
    assert list(map(len, epochs)) == list(map(len, ranks))
    seen = sorted(sample[0] for epoch in epochs for batch in epoch for sample in batch)
    if tail == "exact":
        assert seen == list(range(size))
        return
    assert len({tuple(map(len, epoch)) for epoch in epochs}) == 1
    if tail == "pad":
        assert set(seen) == set(range(size))
        assert len(seen) < size + world_size
    else:
        assert len(set(seen)) == len(seen) == size - size % (batch_size * world_size)


@settings(max_examples=60)
@given(st.integers(0, 16), st.integers(1, 4), st.integers(1, 4), tails, st.data())
def test_resuming_at_every_step_equals_an_unbroken_run(size, batch_size, world_size, tail, data):
    rank = data.draw(st.integers(0, world_size - 1))

    def make(_):
        return loaders(size, world_size, batch_size=batch_size, tail=tail)[rank]

    unbroken = list(rest_of(make(0)))
    for stop in range(len(unbroken) + 1):
        assert stop_and_resume(make, stop) == unbroken


@settings(max_examples=25)
@given(st.integers(0, 30), st.integers(1, 4), st.tuples(*[st.integers(0, 3)] * 2), st.data())
def test_the_number_of_workers_changes_nothing(size, batch_size, workers, data):
    def make(num_workers):
        options = {"num_workers": num_workers, "persistent_workers": size % 2 == 0}
        return loaders(size, 2, batch_size=batch_size, **options)[1]

    unbroken, steps = list(rest_of(make(0))), len(make(0))
    stop = data.draw(st.sampled_from([0, 1, max(0, steps - 1), steps, steps + 1, 2 * steps]))
    assert stop_and_resume(make, stop, workers) == unbroken


@given(
    st.integers(0, 40), st.integers(4, 9), st.tuples(*[st.integers(1, 4)] * 2), st.integers(0, 12)
)
def test_resuming_with_other_ranks_goes_on_through_the_same_order(size, batch, world_sizes, stop):
    options = {"global_batch_size": batch, "tail": "drop"}
    unbroken = global_steps(loaders(size, 1, **options))
    first, second = (loaders(size, world_size, **options) for world_size in world_sizes)
    for loader in first:
        list(islice(rest_of(loader), stop))
    assert all(loader.state_dict() == first[0].state_dict() for loader in first)
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert global_steps(second) == unbroken[stop:]


def test_draws_differ_by_generator_sample_and_epoch_and_spare_the_caller():
    (loader,) = loaders(50, 1, batch_size=7)

    def seed_and_draw(work):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return work(), draws()

    steps, after = seed_and_draw(lambda: list(rest_of(loader)))
    values = [round(value, 6) for step in steps for sample in step for value in sample[1:]]
    assert len(set(values)) == 300
    assert after == seed_and_draw(list)[1]


def test_epochs():
    (loader,) = loaders(6, 1, batch_size=2)
    first, second = list(loader), list(loader)
    assert first != second
    assert loader.epoch == 2
    loader.set_epoch(0)
    assert next(iter(loader)) == first[0]
    state = loader.state_dict()
    assert (list(loader), list(loader)) == (first[1:], second)
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert list(loader) == first[1:]
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    assert (list(loader), list(loader)) == ([], second)


def by_length(seed, epoch):
    order = np.random.permutation(20)  # from the global generator, which the loader seeds
    return [order[:3], order[3:11], [order[0]] * 4, order[11:]]


@pytest.mark.parametrize("world_size", [1, 3])
def test_own_batch_order(world_size):
    def make(_):
        return loaders(20, world_size, batch_order=by_length)[-1]

    unbroken = list(rest_of(make(0)))
    assert [len(batch) for batch in unbroken[:4]] == [-(-n // world_size) for n in (3, 8, 4, 9)]
    assert len(make(0)) == 4
    for stop in range(9):
        assert stop_and_resume(make, stop) == unbroken
    with pytest.raises(tb.ConfigError, match="indices from 0 to 4"):
        list(loaders(5, 1, batch_order=by_length)[0])


def test_state_of_something_else_is_refused(server, config):
    server.put(numbered(10) | numbered(10, "copy") | numbered(10, "other") | {"other/00003": b"33"})

    def make(folder, wrap=lambda dataset: dataset, **options):
        dataset = tb.ObjectDataset.from_prefix(
            f"s3://bucket/{folder}", transform=number, config=config
        )
        return tb.Loader(wrap(dataset), 2, **{"shuffle": True, **options})

    state = json.loads((FIXTURES / "loader-state-v1.json").read_text())
    (copy := make("copy")).load_state_dict(state)
    assert [batch.tolist() for batch in copy] == [batch.tolist() for batch in make("d")][2:]
    for loader, difference in [
        (make("other"), "dataset"),
        (make("d", lambda dataset: Subset(dataset, range(9, -1, -1))), "dataset"),
        (make("d", seed=1), "seed: 0 then, 1 now"),
        (make("d", shuffle=False), "order"),
    ]:
        with pytest.raises(tb.DataError, match=difference):
            loader.load_state_dict(state)
    for damage in [{"version": 2}, {"position": -1}, {"epoch": "1"}]:
        with pytest.raises(tb.DataError, match=next(iter(damage))):
            copy.load_state_dict(state | damage)


def test_resume_fetches_nothing_that_it_skips(server, config):
    server.put(numbered(100))
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=number, config=config)
    loader = tb.Loader(dataset, 10, shuffle=True, num_workers=2)
    loader.load_state_dict(loader.state_dict() | {"position": 70})
    seen = [f"d/{n:05}" for batch in loader for n in batch.tolist()]
    assert len(seen) == 30
    assert {request.key for request in logged(server, "get")} == set(seen)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_start_methods_after_the_parent_has_read(server, config, method):
    server.put(numbered(40))
    dataset = tb.ObjectDataset.from_prefix(
        "bos://bucket/d", transform=number_with_draws, config=config
    )
    options = {"batch_size": 4, "shuffle": True, "collate_fn": list}
    expected = list(rest_of(tb.Loader(dataset, **options)))
    loader = tb.Loader(
        dataset, num_workers=2, persistent_workers=True, multiprocessing_context=method, **options
    )
    next(iter(loader))
    loader.set_epoch(0)
    assert list(rest_of(loader)) == expected


def test_tensors_of_every_kind_cross_from_workers():
    tensors = [torch.arange(6).reshape(2, 3).T, torch.ones(2).bfloat16(), torch.ones(50_000)]
    tensors += [torch.tensor(True), torch.empty(0)]
    tensors += [torch.eye(2).to_sparse()] * (torch.__version__ >= "2.1")  # as for its own loader
    (batch,) = tb.Loader(tensors, len(tensors), collate_fn=list, num_workers=1)
    torch.testing.assert_close(batch, tensors)


def test_a_dataset_with_its_own_getitems_is_read_by_it():
    class Table(RandomNumbers):
        def __getitems__(self, indices):
            return [(index, len(indices)) for index in indices]

    assert next(iter(tb.Loader(Table(5), 2, collate_fn=list))) == [(0, 2), (1, 2)]


class TestBadSamples:
    @pytest.fixture
    def dataset(self, server):
        server.put(numbered(24) | {"d/00005": b"not a number"})
        config = config_for(server, max_attempts=2)
        dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=number, config=config)
        server.delete("d/00017")
        return dataset

    @pytest.mark.parametrize("num_workers", [0, 2])
    def test_are_an_error_with_the_key(self, dataset, num_workers):
        with pytest.raises(tb.SampleError, match="s3://bucket/d/00005: ValueError"):
            list(tb.Loader(dataset, 4, num_workers=num_workers))

    def test_are_replaced_the_same_way_everywhere(self, dataset):
        def steps(world_size, num_workers):
            options = {"max_bad_samples": 3, "num_workers": num_workers, "collate_fn": list}
            ranks = [
                tb.Loader(dataset, global_batch_size=6, rank=rank, world_size=world_size, **options)
                for rank in range(world_size)
            ]
            with pytest.warns(UserWarning, match="replaced a bad sample.*d/000(05|17)"):
                return global_steps(ranks)

        before, expected = tb.counters(), steps(1, 0)
        assert (tb.counters() - before).replaced_samples >= 4
        assert {len(step) for step in expected} == {6}
        assert {n for step in expected for n in step} == set(range(24)) - {5, 17}
        assert steps(2, 2) == expected

    @pytest.mark.filterwarnings("ignore:replaced a bad sample")
    def test_up_to_the_limit_and_never_for_an_outage(self, dataset, server):
        with pytest.raises(tb.SampleError, match=r"max_bad_samples=1.*d/00017"):
            list(tb.Loader(dataset, 4, max_bad_samples=1))
        server.inject(Fault("error", "get", key="00002", times=None))
        with pytest.raises(tb.UnavailableError):
            list(tb.Loader(dataset, 4, max_bad_samples=10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 1, "tail": "wrap"}, "tail must be"),
        ({"batch_size": 1, "rank": 2, "world_size": 2}, "world_size"),
        ({"global_batch_size": 1, "rank": 0, "world_size": 2}, "too small"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tb.ConfigError, match=message):
        tb.Loader(range(4), **options)


def test_two_gloo_ranks(server, tmp_path):
    server.put(numbered(21))
    run_python([TESTS / "data/loading/two_ranks.py", tmp_path], server)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert len(logged(server, "list")) == 2  # one for the data and one for the empty folder
    for name in ("loader", "stream"):
        assert len(ranks[0][name]) == len(ranks[1][name]) == 11
        assert set(ranks[0][name] + ranks[1][name]) == set(range(21))
    assert all("is empty" in rank["error"] for rank in ranks)


@pytest.mark.parametrize("generator", range(3))
def test_a_dataset_that_only_rarely_draws_is_seeded_all_the_same(generator):
    class Rare:
        def __init__(self, drawing):
            self.drawing = drawing

        def __len__(self):
            return 20

        def __getitem__(self, index):
            draw = [lambda: torch.randn(()).item(), np.random.randn, random.random][generator]
            return draw() if index in self.drawing else 0.0

    rare, always = (torch.cat(list(tb.Loader(Rare(d), 4))) for d in ([9, 10, 17], range(20)))
    assert torch.equal(rare[[9, 10, 17]], always[[9, 10, 17]])


def test_workers_end_when_their_parent_is_killed_with_batches_unread(server):
    source = """
        import os, torch, torchbucket as tb

        batches = iter(tb.Loader(torch.zeros(99, 15_000), 1, num_workers=2, prefetch_factor=8))
        print(next(batches).shape, next(batches).shape, flush=True)
        os.kill(os.getpid(), 9)
    """
    with started(script(source), server) as process:
        output, _ = process.communicate(timeout=90)  # which lasts while a worker has the pipe
    assert (process.returncode, output.count("15000")) == (-9, 2)


def test_numpys_integers_leave_the_state_plain():
    sizes = {"batch_size": 2, "rank": 0, "world_size": 2, "seed": 1}
    loader = tb.Loader(list(range(9)), shuffle=True, **{k: np.int64(v) for k, v in sizes.items()})
    next(iter(loader))
    assert set(map(type, loader.state_dict().values())) == {int, str}


class WithOwnGenerator:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.seed


def seed_the_dataset(_):
    info = torch.utils.data.get_worker_info()
    info.dataset.seed = info.seed


def test_worker_init_fn_gets_the_dataset_and_a_seed_of_its_own():
    def seeds(rank):
        options = {"rank": rank, "world_size": 2, "worker_init_fn": seed_the_dataset}
        loader = tb.Loader(WithOwnGenerator(), 1, num_workers=1, **options)
        return [int(batch) for _ in range(2) for batch in loader]

    assert len({*seeds(0), *seeds(1), *seeds(0)}) == 4


def test_getitems_must_not_collate():
    class Batching(list):
        def __getitems__(self, indices):
            return torch.tensor(indices), torch.tensor(indices)

    with pytest.raises(tb.ConfigError, match="a sample for each index"):
        list(tb.Loader(Batching(range(8)), 4))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "shuffle": True},
        {"batch_size": 3, "tail": "drop"},
        {"global_batch_size": 4, "tail": "exact", "rank": 1, "world_size": 2},
        {"batch_order": lambda seed, epoch: [[epoch], [4, 5, 6], [7, 8]]},
    ],
)
def test_seek_and_step(options):
    loader = tb.Loader(range(13), **options)
    loader.set_epoch(2)
    whole = [(batch.tolist(), loader.step) for batch in loader]
    assert [step for _, step in whole] == [*range(1, len(loader) + 1)]
    for step in range(len(whole) + 2):
        early = iter(loader)  # as Lightning makes one before it names the epoch
        loader.seek(2, step)
        assert loader.step == min(step, len(whole))
        assert [(batch.tolist(), loader.step) for batch in early] == whole[step:]
        assert loader.epoch == 3


def test_workers_that_pass_over_signals_do_not_hold_up_the_exit(server):
    source = """
        import torchbucket as tb
        loader = tb.Loader(range(1000), 2, num_workers=2, persistent_workers=True)
        batches = iter(loader)
        print(next(batches).tolist())
        import multiprocessing.util
        workers = multiprocessing.active_children()
        report = lambda: print([worker.exitcode for worker in workers])
        multiprocessing.util.Finalize(None, report, exitpriority=-1)
    """
    assert run_python(script(source), server) == "[0, 1]\n[0, 0]\n"
