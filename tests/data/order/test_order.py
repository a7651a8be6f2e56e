import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchbucket._util.seeds import derive
from torchbucket.data.order._permutation import permute
from torchbucket.data.order._plans import BlockShuffle, FullShuffle
from torchbucket.data.order._shards import Shard


def shuffled(size, seed=0, epoch=0):
    return FullShuffle(size, seed, epoch).at(np.arange(size))


def test_golden_vectors():
    """Saved positions depend on these. If they change, the state's version must too."""
    assert derive(0) == 0xE220A8397B1DCDAF  # SplitMix64's published first value
    assert shuffled(10) == [6, 1, 3, 9, 8, 0, 2, 5, 4, 7]
    assert shuffled(10, seed=7, epoch=3) == [9, 2, 7, 5, 4, 6, 1, 8, 0, 3]
    assert permute(np.array([0, 1, 10**12 - 1]), 10**12, 1, 2).tolist() == [
        775631052370,
        295228107559,
        808402623277,
    ]


@given(st.integers(0, 20_000), st.integers(0, 2**64), st.integers(0, 1000))
def test_it_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(size, seed, epoch)) == list(range(size))


def test_every_order_of_a_few_is_equally_likely():
    counts = collections.Counter(tuple(shuffled(4, epoch=epoch)) for epoch in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 50  # chi-squared, p = 0.001


def test_neighbours_are_unrelated():
    order = np.array(shuffled(100_000))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.02
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.02


@given(st.integers(1, 300), st.integers(2, 40), st.integers(0, 5))
def test_a_block_shuffle_has_each_sample_once_in_runs(size, block_size, epoch):
    order = BlockShuffle(size, 0, epoch, block_size=block_size).at(np.arange(size))
    assert sorted(order) == list(range(size))
    assert all(order[p] == (order[p - 1] + 1) % size for p in range(size) if p % block_size)


def test_the_block_shuffle_is_pinned():
    order = BlockShuffle(14, 1, 2, block_size=3).at(np.arange(14))
    assert order == [6, 7, 8, 9, 10, 11, 12, 13, 0, 3, 4, 5, 1, 2]


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 7))
def test_shards_hold_each_position_once(total, run, readers):
    shards = [Shard(total, run, number, readers) for number in range(readers)]
    positions = [at for shard in shards for at in shard.positions(np.arange(shard.size)).tolist()]
    assert sorted(positions) == list(range(total))


def test_the_shards_are_pinned():
    first, second = (Shard(11, 2, number, 2) for number in range(2))
    assert first.positions(np.arange(first.size)).tolist() == [0, 1, 4, 5, 8, 10]
    assert second.positions(np.arange(second.size)).tolist() == [2, 3, 6, 7, 9]
