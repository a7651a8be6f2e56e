"""Where a loop over a loader begins, after a peek, a break or a resume."""

import json
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchbucket as tb
from samples import RandomNumbers


def make(size=10, shuffle=True, **options):
    return tb.Loader(RandomNumbers(size), 2, shuffle=shuffle, collate_fn=list, **options)


def epochs(count, **options):
    loader = make(**options)
    return [list(loader) for _ in range(count)]


def resumed(loader, **options):
    (other := make(**options)).load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return other


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False}, {"size": 2}, {"num_workers": 1, "persistent_workers": True}],
    ids=str,
)
def test_a_peek_takes_nothing_away(options):
    loader = make(**options)
    for number, epoch in enumerate(epochs(3, **options)):
        assert next(iter(loader)) == epoch[0]
        assert loader.epoch == number
        assert list(loader) == epoch


def test_nor_does_an_iterator_that_is_kept_or_never_used():
    loader = make()
    iter(loader)
    next(kept := iter(loader))
    assert [list(loader), list(loader)] == epochs(2)
    assert list(kept) == []


@pytest.mark.parametrize("stop", range(6))
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_peek_after_a_resume_takes_nothing_away(stop, sets_epoch):
    found = list(islice(first := make(), stop))
    next(iter(loader := resumed(first)))
    for epoch in range(loader.epoch, 2):
        if sets_epoch:
            loader.set_epoch(epoch)
        found += loader
    assert found == [batch for epoch in epochs(2) for batch in epoch]


def test_loops_that_are_cut_short_go_on_through_the_data():
    loader, (first, second) = make(), epochs(2)
    loops = [list(islice(loader, 3)) for _ in range(4)]
    assert loops == [first[:3], first[3:], second[:3], second[3:]]


def test_with_set_epoch_each_short_loop_is_the_start_of_its_epoch():
    loader = make()
    for number, epoch in enumerate(epochs(3)):
        for _ in range(2):
            loader.set_epoch(number)
            assert list(islice(loader, 3)) == epoch[:3]


def test_set_epoch_starts_over_after_a_break_and_a_peek():
    list(islice(loader := make(), 3))
    next(iter(loader))
    loader.set_epoch(0)
    assert [list(loader)] == epochs(1)


@pytest.mark.parametrize("stop", range(2, 8))
def test_a_loop_for_each_step_moves_on_and_resumes(stop):
    loader, (first, second) = make(), epochs(2)
    found = [next(iter(loader)) for _ in range(stop)]
    loader = resumed(loader)
    found += [next(iter(loader)) for _ in range(11 - stop)]
    assert found == [first[0], *first, *second]


def test_a_loop_for_each_step_resumes_from_a_state_taken_inside_it():
    loader = make()
    next(iter(loader)), next(iter(loader))
    for _ in loader:
        other = resumed(loader)
        break
    assert [next(iter(other)) for _ in range(4)] == [next(iter(loader)) for _ in range(4)]


def test_a_state_from_the_first_step_after_a_peek_allows_another():
    next(iter(loader := make()))
    for _ in loader:
        other = resumed(loader)
        break
    next(iter(other))
    assert list(other) == epochs(1)[0][1:]


@pytest.mark.parametrize(("shuffle", "length"), [(True, 1), (True, 2), (False, 1), (False, 2)])
def test_ranks_stay_in_step_when_only_one_takes_a_state(shuffle, length):
    ranks = [make(20, shuffle, rank=rank, world_size=2) for rank in range(2)]
    for loader in ranks:
        list(islice(loader, length))
    ranks[0].state_dict()
    assert len(list(ranks[0])) == len(list(ranks[1]))


def test_without_a_shuffle_no_peek_takes_anything_away():
    loader, (epoch,) = make(shuffle=False), epochs(1, shuffle=False)
    assert [next(iter(loader)) for _ in range(4)] == epoch[:1] * 4
    assert (loader.epoch, list(loader)) == (0, epoch)


def test_an_evaluation_is_whole_after_a_short_one():
    loader = make(shuffle=False)
    for length in (1, 1, 2, 4, 5, 3, 99):
        indices = [sample[0] for batch in islice(loader, length) for sample in batch]
        assert indices == list(range(min(10, 2 * length)))


def test_a_loop_that_fails_at_its_second_batch_was_no_peek():
    failures = [tb.UnavailableError("away")]

    class Flaky(RandomNumbers):
        def __getitem__(self, index):
            if index == epoch[1][0][0] and failures:
                raise failures.pop()
            return super().__getitem__(index)

    (epoch,), found = epochs(1), []
    loader = tb.Loader(Flaky(10), 2, shuffle=True, collate_fn=list)
    with pytest.raises(tb.UnavailableError):
        found.extend(loader)
    assert found + list(loader) == epoch


lengths = st.lists(st.integers(0, 6), max_size=5)


@given(st.integers(1, 10), st.booleans(), lengths, lengths)
def test_a_running_loader_does_what_its_saved_state_does(size, shuffle, earlier, later):
    loader = make(size, shuffle)
    for length in earlier:
        list(islice(loader, length))
    other = resumed(loader, size=size, shuffle=shuffle)
    for length in later:
        assert other.epoch == loader.epoch
        assert list(islice(other, length)) == list(islice(loader, length))
