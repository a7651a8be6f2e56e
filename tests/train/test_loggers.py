"""The Executor's log reaches a logger once, whole and in order, however the run is broken."""

import json
import shutil
import sys
import threading

import pytest

import torchbucket as tb
from torchbucket.train.reporting import _loggers
from training import Counting, build, read_log

SPEEDS = {"samples_per_s", "data_wait"}


class Service:
    """Like the real ones, it keeps a curve for each id and cannot take a step back."""

    def __init__(self):
        self.curves, self.endings = {}, []

    def start(self, run_id, name, settings):
        self.rows, self.name, self.settings = self.curves.setdefault(run_id, []), name, settings
        return self.rows[-1]["step"] if self.rows else 0

    def log(self, step, values):
        self.rows.append({"step": step} | {k: values[k] for k in values.keys() - SPEEDS})

    def finish(self, state):
        self.endings.append(state)


def train(output, logger, stop_at=None, error=SystemExit, **options):
    def spy(task, model, batch):
        if (executor.step, model.training) == stop_at:
            raise error

    counting = [tb.Callback(Counting(), every_steps=3), tb.Callback(Counting(), every_epochs=1)]
    options = {"log_every_steps": 1, "checkpoint_every_steps": 4, "epochs": 2} | options
    executor = build(output, spy=spy, logs=["jsonl", logger], callbacks=counting, **options)
    if stop_at is None:
        return executor.train()
    with pytest.raises(error):
        executor.train()


def whole_log(output):
    scores = json.loads((output / "results.json").read_text())["scores"]
    *rows, last = read_log(output)
    return [*rows, last | {name: v for name, v in scores.items() if name.startswith("test/")}]


@pytest.mark.parametrize("stop_at", [(2, True), (6, True), (7, False), (7, True), (14, False)])
def test_a_resumed_run_continues_its_curve(stop_at, tmp_path):
    """Before the first checkpoint, beyond one, and around validation."""
    train(output := tmp_path / "first", service := Service(), stop_at, RuntimeError)
    train(output, service)
    train(output, service)
    assert list(service.curves.values()) == [whole_log(output)]
    assert [row["step"] for row in service.rows] == list(range(1, 15))
    assert "test/kind/accuracy" in service.rows[-1]
    assert service.endings == ["failed", "finished", "finished"]
    assert (service.name, service.settings["optimizer.lr"]) == ("first", 0.01)
    assert len(next(iter(service.curves))) == 21


def test_a_longer_run_and_a_logger_that_joins_late(tmp_path):
    train(tmp_path, early := Service(), (11, True))
    status = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(
        json.dumps(status | {"state": "running", "at_s": 0})
    )  # killed
    train(tmp_path, early)
    train(tmp_path, early, epochs=3)
    train(tmp_path, late := Service(), epochs=3)
    assert [[row["step"] for row in rows] for rows in early.curves.values()] == [[*range(1, 22)]]
    assert late.curves == dict.fromkeys(early.curves, whole_log(tmp_path))


@pytest.mark.parametrize("cause", ["rewind", "setting", "skip", "deleted"])
def test_steps_that_are_trained_in_another_way_get_a_new_curve(cause, tmp_path):
    train(tmp_path, service := Service(), (10, True), RuntimeError)
    options = {"lr": 0.1, "allow_changes": ["optimizer.lr"]} if cause == "setting" else {}
    options |= {"skip_steps": [[9, 10]]} if cause == "skip" else {}
    if cause == "rewind":
        tb.Checkpoints(tmp_path).rewind(4)
    if cause == "deleted":
        shutil.rmtree(tmp_path)
    train(tmp_path, service, (10 if options else 6, True), RuntimeError, **options)
    train(tmp_path, service, **options)
    old, new = service.curves.values()
    assert (len(old), new) == (10, whole_log(tmp_path))


def test_a_job_that_stops_early_does_not_hide_how_far_an_earlier_one_came(tmp_path):
    train(tmp_path, service := Service(), (11, True), RuntimeError)
    train(tmp_path, service, (8, True))
    train(tmp_path, service, lr=0.1, allow_changes=["optimizer.lr"])
    assert [len(rows) for rows in service.curves.values()] == [11, 14]


def test_a_resume_goes_on_without_a_service_that_cannot_start(tmp_path, capfd):
    train(tmp_path, service := Service(), (5, True))
    (away := Service()).start = lambda *_: {}["key"]
    train(tmp_path, away)
    assert "could not start" in capfd.readouterr().err
    train(tmp_path, service)
    assert list(service.curves.values()) == [whole_log(tmp_path)]
    assert "logger" not in capfd.readouterr().err


def test_a_curve_with_the_steps_of_another_run_is_named(tmp_path, capfd):
    (service := Service()).rows = []
    service.start = lambda *_: 12
    train(tmp_path, service)
    assert [row["step"] for row in service.rows] == [13, 14]
    assert "has steps up to 12 that are not from this run" in capfd.readouterr().err


def test_a_service_that_is_away_costs_no_training_and_no_row(tmp_path, capfd):
    class Away(Service):
        def log(self, step, values):
            if step == 5 and not self.endings:
                raise ConnectionError("no route")
            super().log(step, values)

    train(tmp_path, service := Away())
    said = capfd.readouterr().err
    assert said.count("the logger Away failed, and will be tried again: no route") == 1
    assert "lacks the steps from 5 on" in said
    train(tmp_path, service)
    assert list(service.curves.values()) == [whole_log(tmp_path)]


def test_a_service_that_hangs_does_not_hold_the_job(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(_loggers, "_PATIENCE_S", 0.01)
    service, released = Service(), threading.Event()
    service.log = lambda *_: released.wait()
    assert train(tmp_path, service)
    assert "lacks the steps from 1 on" in capfd.readouterr().err
    released.set()


def test_mistakes(tmp_path, monkeypatch):
    with pytest.raises(tb.ConfigError, match="'mlflow', 'swanlab', not 'wand'"):
        train(tmp_path, "wand")
    for wrong in (print, Service):
        with pytest.raises(tb.ConfigError, match=r"methods of tb\.Logger"):
            train(tmp_path, wrong)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(tb.ConfigError, match="pip install wandb"):
        train(tmp_path, "wandb")
    (service := Service()).start = lambda *_: {}["key"]
    with pytest.raises(tb.Error, match="the logger Service could not start"):
        train(tmp_path, service)
    assert tb.Checkpoints(tmp_path).steps() == []
