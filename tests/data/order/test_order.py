import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchbucket._util.seeds import derive
from torchbucket.data.order._order import Hand, Order, permute


def shuffled(size, seed=0, epoch=0):
    return list(Order(size, True, seed, epoch).at(range(size)))


def test_golden_vectors():
    """Saved positions depend on these. If they change, ORDER_VERSION must too."""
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
    order = list(Order(size, True, 0, epoch, block_size).at(range(size)))
    assert sorted(order) == list(range(size))
    assert all(order[p] == (order[p - 1] + 1) % size for p in range(size) if p % block_size)


def test_the_block_shuffle_is_pinned():
    assert list(Order(14, True, 1, 2, 3).at(range(14))) == [
        6,
        7,
        8,
        9,
        10,
        11,
        12,
        13,
        0,
        3,
        4,
        5,
        1,
        2,
    ]


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 7))
def test_hands_hold_each_card_once(total, run, players):
    hands = [Hand(total, run, player, players) for player in range(players)]
    cards = [card for hand in hands for card in hand.cards(np.arange(hand.size)).tolist()]
    assert sorted(cards) == list(range(total))
