"""A task with `lengths`, or with a `block_size`."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchbucket as tb
from torchbucket.train.feeding._by_length import batches_by_length

LENGTHS = np.random.default_rng(0).integers(1, 60, 1003)


def batches_seen(output, count, stop_at=None, **options):
    seen, model = [], torch.nn.Linear(1, 1)

    def loss(model, batch):
        if executor.step == stop_at:
            raise SystemExit
        seen.append(batch.tolist())
        return model(batch[:, None].float()).mean()

    order = options.pop("order", {"lengths": LENGTHS[:count]})
    task = tb.Task("t", train=range(count), loss=loss, **order)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    options = {"batch_size": 4, "epochs": 2, "checkpoint_every_steps": 1, **options}
    executor = tb.Executor(model, [task], optimizer=optimizer, output=output, **options)
    if stop_at is None:
        executor.train()
    else:
        with pytest.raises(SystemExit):
            executor.train()
    return seen


def test_the_order_is_pinned():
    batches = batches_by_length(np.array([5, 1, 4, 2, 3, 9, 7]), 2, False, 1, 2)
    assert [batch.tolist() for batch in batches] == [[6, 5], [1, 3], [4, 2], [0]]


def test_batches_have_little_padding_and_differ_by_epoch():
    first, second = (batches_by_length(LENGTHS, 8, False, 0, epoch) for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == list(range(len(LENGTHS)))
    assert sum(len(batch) * LENGTHS[batch].max() for batch in first) < 1.05 * LENGTHS.sum()
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    longest = [LENGTHS[batch].max() for batch in first[:32]]
    assert longest != sorted(longest)


@pytest.mark.parametrize(("count", "drop_last"), [(10, False), (10, True), (8, False), (3, False)])
def test_a_stopped_run_sees_the_same_batches(tmp_path, count, drop_last):
    whole = batches_seen(tmp_path / "whole", count, drop_last=drop_last)
    assert sum(map(len, whole)) == 2 * (8 if drop_last else count)
    for step in range(1, len(whole)):
        before = batches_seen(tmp_path / str(step), count, step, drop_last=drop_last)
        assert before + batches_seen(tmp_path / str(step), count, drop_last=drop_last) == whole


def test_blocks_reach_the_loader_and_resume(tmp_path):
    order = {"block_size": 4}
    whole = batches_seen(tmp_path / "whole", 12, order=order)
    assert all(batch == [(batch[0] + n) % 12 for n in range(4)] for batch in whole)
    before = batches_seen(tmp_path / "cut", 12, 2, order=order)
    with pytest.raises(tb.DataError, match="block_size was 4"):
        batches_seen(tmp_path / "cut", 12, order={})
    assert before + batches_seen(tmp_path / "cut", 12, order=order) == whole


def test_another_batch_size_goes_on_from_a_whole_batch(tmp_path):
    batches_seen(tmp_path, 10, stop_at=1)
    seen = batches_seen(tmp_path, 10, batch_size=3, allow_changes=["batch_size"])
    assert list(map(len, seen))[:3] == [3, 3, 1]


@pytest.mark.parametrize("train", [range(3), DataLoader(range(2))])
def test_lengths_must_fit_a_dataset(train):
    with pytest.raises(tb.ConfigError, match="lengths needs a dataset, and one for each sample"):
        tb.Task("t", train=train, lengths=[1, 2], loss=print)
