"""`tb.Run`. Kills and signals are in tests/integrations/test_contract.py."""

import contextlib
import shutil

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import torchbucket as tb
from support import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:the steps after")


class Seen:
    def __init__(self):
        self.all = []

    def state_dict(self):
        return {"all": self.all}

    def load_state_dict(self, state):
        self.all = state["all"]


def train(output, stop_at=None, **options):
    """Two loops in each epoch, one of them over two loaders, and work before and after them."""
    torch.manual_seed(0)
    seen, (a, b, c) = Seen(), (tb.Loader(range(6), 2, shuffle=True, seed=n) for n in range(3))
    run = tb.Run(output, {"seen": seen, "a": a, "b": b, "c": c}, **options)
    for epoch in run.epochs(2):
        torch.rand(1)
        for loader in (zip(a, b, strict=True), c):
            for batch in run.batches(loader):
                if run.step == stop_at:
                    return run._checkpoints.wait()
                seen.all.append([epoch, str(batch), torch.rand(1).item()])
        seen.all.append(torch.rand(1).item())
    return seen.all


@pytest.mark.parametrize("options", [{"every_steps": 1}, {"every_steps": 3}, {"every_s": 1e-9}])
def test_it_goes_on_from_every_step(tmp_path, options):
    unbroken = train(tmp_path / "whole")
    assert len(unbroken) == 14
    for step in range(12):
        train(tmp_path / str(step), step, **options)
        every = options.get("every_steps", 1)
        assert (
            tb.Checkpoints(tmp_path / str(step)).steps()[-1:]
            == [step - step % every][: step >= every]
        )
        assert train(tmp_path / str(step), **options) == unbroken


def test_version_1_goes_on(tmp_path):
    shutil.copytree(FIXTURES / "frameworks-v1/run", tmp_path / "old")
    assert train(tmp_path / "old") == train(tmp_path / "new")


def test_mistakes_are_named(tmp_path):
    loader = tb.Loader(range(4), 2)
    with pytest.raises(tb.ConfigError, match="'step' has no state_dict"):
        tb.Run(tmp_path, {"step": 3})
    run = tb.Run(tmp_path, {"loader": loader})
    with pytest.raises(tb.ConfigError, match=r"inside `for epoch in run.epochs"):
        run.batches(loader)
    for _ in run.epochs(1):
        for other in (tb.Loader(range(4), 2), DataLoader(range(4))):
            with pytest.raises(tb.ConfigError, match="would not resume"):
                run.batches(other)
    with pytest.raises(tb.DataError, match=r"states of \['loader'\], not of \['other'\]"):
        tb.Run(tmp_path, {"other": loader})
    with pytest.raises(tb.DataError, match=r"cannot restore 'loader' .* another dataset"):
        tb.Run(tmp_path, {"loader": tb.Loader(range(5), 2)})
    tb.Checkpoints(tmp_path).save(9, {"model": 1})
    with pytest.raises(tb.DataError, match="not written by a Run"):
        tb.Run(tmp_path, {"loader": loader})


def regress(output, body, stop_at=None):
    """`body` is an epoch's. Returns the weights, or None if it was stopped."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    own = [torch.optim.SGD(layer.parameters(), 0.1) for layer in model]
    loader = tb.Loader(torch.arange(7.0)[:, None] / 7, 1, shuffle=True)
    objects = {"model": model, "loader": loader, "first": own[0], "second": own[1]}
    run = tb.Run(output, objects, every_steps=1)

    def loss_of(batch):
        if run.step == stop_at:
            run._checkpoints.wait()
            raise SystemExit
        return model(batch).square().mean()

    with contextlib.suppress(SystemExit):
        for epoch in run.epochs(3):
            if body(run, epoch, run.batches(loader), loss_of, own):
                break
        return [parameter.tolist() for parameter in model.parameters()], run.step
    return None


def accumulating(run, epoch, batches, loss_of, optimizers):
    for batch in batches:
        (loss := loss_of(batch)).backward()
        for optimizer, every in zip(optimizers, (1, 3), strict=True):
            if (run.batch_index + 1) % every == 0 or run.batch_index == 6:
                optimizer.step()
                optimizer.zero_grad()
    assert loss >= 0  # which a loop without batches would not have set


def stepping_by_hand(run, epoch, batches, loss_of, optimizers):
    for batch in batches:
        loss_of(batch).backward()
        for optimizer in optimizers:
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.data -= parameter.grad / 10
            optimizer.zero_grad(set_to_none=False)


def stopping_early(run, epoch, batches, loss_of, optimizers):
    accumulating(run, epoch, batches, loss_of, optimizers)
    if epoch == 1:
        run.finish()
    return epoch == 1


@pytest.mark.parametrize("body", [accumulating, stepping_by_hand, stopping_early])
def test_usual_loops_resume_at_every_step(tmp_path, body):
    whole = regress(tmp_path / "whole", body)
    assert regress(tmp_path / "whole", body) == whole
    for step in range(3, 10):
        assert regress(output := tmp_path / str(step), body, stop_at=step) is None
        assert tb.Checkpoints(output).steps()[-1] > step - 3
        assert regress(output, body) == whole


def test_loops_that_would_not_resume_are_told_of(tmp_path):
    def leave_early():
        run = tb.Run(tmp_path, {"loader": (loader := tb.Loader(range(4), 2))})
        for _ in run.epochs(2):
            for _ in run.batches(loader):
                with pytest.raises(tb.ConfigError, match="inside another"):
                    run.batches(loader)
            with pytest.raises(tb.ConfigError, match="would not resume"):
                run.batches(tqdm(tb.Loader(range(4), 2), disable=True))
            break

    with pytest.warns(UserWarning, match="steps after 0 are not saved"):
        leave_early()
