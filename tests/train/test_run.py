"""`tb.Run`. Kills and signals are in tests/integrations/test_contract.py."""

import shutil

import pytest
import torch
from torch.utils.data import DataLoader

import torchbucket as tb
from support import FIXTURES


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
