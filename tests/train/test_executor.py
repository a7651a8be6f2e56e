import pytest
import torch
from torch import nn
from torchmetrics import MeanAbsoluteError

import torchbucket as tb


class Noisy:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((3,), index / 10) + torch.rand(3), torch.tensor([index / 5])


class Crash(Exception):
    pass


def build(output, crash_at=None, sizes=(10, 7), **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def loss(model, batch):
        if model.training and executor.step == crash_at:
            raise Crash
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    tasks = [tb.Task(f"t{n}", train=Noisy(size), loss=loss) for n, size in enumerate(sizes)]
    options = {
        "batch_size": 4,
        "epochs": 3,
        "checkpoint_every_steps": 2,
        "device": "cpu",
        **options,
    }
    optimizer = torch.optim.Adam(model.parameters(), options.pop("lr", 0.01))
    executor = tb.Executor(model, tasks, optimizer=optimizer, output=output, **options)
    return executor


def test_a_run_that_stops_at_any_step_ends_with_the_same_weights(tmp_path):
    build(tmp_path / "unbroken").train()
    expected = tb.load(tmp_path / "unbroken/model.pt")
    for step in range(15):
        with pytest.raises(Crash):
            build(tmp_path / str(step), crash_at=step).train()
        build(tmp_path / str(step), num_workers=int(step % 5 == 0)).train()
        torch.testing.assert_close(tb.load(tmp_path / f"{step}/model.pt"), expected, rtol=0, atol=0)


def test_more_epochs_are_allowed_and_other_changes_named(tmp_path):
    build(tmp_path, epochs=1).train()
    for change, message in [
        ({"batch_size": 2}, "batch_size was 4"),
        ({"sizes": (10, 8)}, "dataset"),
    ]:
        with pytest.raises(tb.DataError, match=message):
            build(tmp_path, **change).train()
    (executor := build(tmp_path, epochs=2, crash_at=4)).train()
    assert executor.step == 10


def test_a_loss_that_is_not_finite_is_never_saved(tmp_path):
    with pytest.raises(tb.Error, match="the loss became"):
        build(tmp_path, lr=1e30).train()
    assert tb.Checkpoints(tmp_path / "checkpoints").steps() == []


def test_scores_weigh_every_sample_equally(tmp_path):
    model = nn.Linear(1, 1)
    data = [(torch.zeros(1), model.bias.detach() + n) for n in range(5)]
    task = tb.Task(
        "t",
        train=data,
        valid=data,
        loss=lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
        metrics={"error": MeanAbsoluteError()},
        metric_inputs=lambda model, batch: (model(batch[0]), batch[1]),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    executor = tb.Executor(model, [task], optimizer=optimizer, output=tmp_path, batch_size=4)
    assert executor.evaluate() == pytest.approx({"t/loss": 6, "t/error": 2})
