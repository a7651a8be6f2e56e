import collections
import copy
import csv
import json
import math
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, MeanMetric
from torchmetrics.classification import MulticlassRecall

import torchbucket as tb
from support import read
from torchbucket.testing import Fault
from torchbucket.train._task_schedule import TaskSchedule
from training import Net, Points, assert_same_weights, build, kind_inputs, read_log


def simple(output, model=None, task=None, **options):
    """One task, with SGD."""
    model = model or Net()
    loss = lambda model, batch: functional.cross_entropy(*kind_inputs(model, batch))  # noqa: E731
    task = tb.Task(**{"name": "t", "train": Points(8), "loss": loss} | (task or {}))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, options.pop("momentum", 0))
    options = {"batch_size": 4, "device": "cpu", **options}
    return tb.Executor(model, [task], optimizer=optimizer, output=output, **options)


def scripted(output, scores, **options):
    """An executor whose validation gives these scores, one an epoch."""
    task = {
        "valid": Points(1),
        "metrics": {"score": MeanMetric(nan_strategy="disable")},
        "metric_inputs": lambda *_: (torch.tensor(scores[executor.epoch]),),
    }
    executor = simple(output, task=task, **{"epochs": len(scores), "best": "t/score"} | options)
    return executor


def test_a_step_is_that_of_a_plain_loop(tmp_path):
    plain, batches = Net(), []

    def loss(model, batch):
        batches.append(batch)
        return functional.cross_entropy(*kind_inputs(model, batch))

    options = {"epochs": 3, "clip_grad_norm": 0.1}
    (executor := simple(tmp_path, copy.deepcopy(plain), {"loss": loss}, **options)).train()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        functional.cross_entropy(*kind_inputs(plain, batch)).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
    torch.testing.assert_close(executor.model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_tasks_weight_multiplies_its_gradient(tmp_path):
    start, moves = Net(), []
    for weight in (1, 0.25):
        model = copy.deepcopy(start)
        simple(tmp_path / str(weight), model, {"weight": weight}, batch_size=8).train()
        moves.append(model.heads["kind"].bias - start.heads["kind"].bias)
    torch.testing.assert_close(moves[0] * 0.25, moves[1])


@pytest.mark.parametrize("tau", [0, 0.8, 1])
def test_task_shares_follow_tau(tmp_path, tau):
    counts = collections.Counter()
    spy = lambda task, model, batch: counts.update([task] * model.training)  # noqa: E731
    options = {"epochs": 1, "steps_per_epoch": 600, "checkpoint_every_steps": 1000}
    build(tmp_path, sizes=(100, 10), batch_size=1, tau=tau, spy=spy, **options).train()
    share = 100**tau / (100**tau + 10**tau)
    assert counts["kind"] / 600 == pytest.approx(
        share, abs=3 * math.sqrt(share * (1 - share) / 600)
    )
    # Closely, over more draws than a test can train on.
    drawn = collections.Counter(map(TaskSchedule([100, 10], tau, 0).task_at, range(100_000)))
    assert drawn[0] / 100_000 == pytest.approx(share, abs=0.004)


@pytest.mark.parametrize("options", [{"micro_batch_size": 4}, {"micro_batch_size": 1}])
def test_accumulation_gives_the_whole_batchs_gradient(tmp_path, options):
    sizes = []
    build(tmp_path / "whole", optimizer="SGD", noise=0.2).train()
    spy = lambda task, model, batch: sizes.append(len(batch[0]))  # noqa: E731
    build(tmp_path / "pieces", optimizer="SGD", noise=0.2, spy=spy, **options).train()
    assert max(sizes) == options["micro_batch_size"]
    assert_same_weights(tmp_path / "whole", tmp_path / "pieces", 1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(tmp_path, precision):
    kinds = set()
    spy = lambda task, model, batch: kinds.add(model(batch[0]).dtype)  # noqa: E731
    scores = build(tmp_path, precision=precision, spy=spy, epochs=8, lr=0.05).train()
    assert kinds == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert scores["kind/accuracy"] == 1


@pytest.mark.parametrize(
    ("scheduler", "warmup", "expected"),
    [
        ("constant", 4, [2 / 4, 3 / 4, 1, 1, 1, 1]),
        ("linear", 1 / 3, [1, 1, 3 / 4, 2 / 4, 1 / 4, 0]),
        ("cosine", 0, [(1 + math.cos(math.pi * n / 6)) / 2 for n in range(1, 7)]),
    ],
)
def test_schedules(tmp_path, scheduler, warmup, expected):
    simple(tmp_path, scheduler=scheduler, warmup=warmup, epochs=3, log_every_steps=1).train()
    assert [row["lr"] * 10 for row in read_log(tmp_path)] == pytest.approx(expected)


def test_a_scheduler_can_follow_the_score(tmp_path):
    def plateau(optimizer, _):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5)

    scripted(tmp_path, [1, 2], mode="min", scheduler=plateau).train()
    (executor := scripted(tmp_path, [1, 2, 2], mode="min", scheduler=plateau)).train()
    assert executor.optimizer.param_groups[0]["lr"] == 0.05


def test_a_plateau_is_judged_by_the_mode_of_best_and_outlasts_other_changes(tmp_path):
    def plateau(optimizer, _):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)

    options = {"mode": "max", "scheduler": plateau}
    (executor := scripted(tmp_path, [1, 2, 3, 2], **options)).train()
    assert executor.optimizer.param_groups[0]["lr"] == 0.05
    executor = scripted(
        tmp_path, [1, 2, 3, 2, 2.5], momentum=0.5, allow_changes="optimizer", **options
    )
    executor.train()
    group = executor.optimizer.param_groups[0]
    assert (group["lr"], group["momentum"]) == (0.025, 0.5)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda e: {"sample": "text"}, r"returned \['sample'\], which must each be one number"),
        (lambda e: e.optimizer.add_param_group({"params": torch.ones(1)}), "requires_grad_"),
    ],
)
def test_a_callbacks_mistakes_are_named(tmp_path, action, message):
    with pytest.raises(tb.ConfigError, match=message):
        build(tmp_path, callbacks=[tb.Callback(action, every_steps=1)]).train()


class TestOutOfMemory:
    @staticmethod
    def beyond(limit, error):
        """Fails half-way through the backward pass, when some gradients exist already."""

        def spy(task, model, batch):
            def fail(*_):
                hook.remove()
                raise error

            if len(batch[0]) > limit:
                if not model.training:
                    raise error
                hook = model.blocks[0][0].weight.register_hook(fail)

        return spy

    @pytest.mark.parametrize(
        "error",
        [
            torch.cuda.OutOfMemoryError(),
            RuntimeError("NPU out of memory. Tried to allocate 2 GiB"),
            MemoryError(),
        ],
    )
    def test_no_sample_is_lost_in_training_or_evaluation(self, tmp_path, capsys, error):
        options = {
            "optimizer": "SGD",
            "noise": 0.2,
            "num_workers": isinstance(error, MemoryError) + 0,
        }
        expected = build(tmp_path / "roomy", **options).train()
        executor = build(tmp_path / "tight", spy=self.beyond(2, error), **options)
        assert executor.train() == pytest.approx(expected, abs=1e-6)
        assert_same_weights(tmp_path / "roomy", tmp_path / "tight", 1e-6)
        assert re.search(r"Epoch 3/3.*out of memory \d+×", capsys.readouterr().err)

    def test_a_real_failure_of_the_allocator(self, tmp_path):
        spy = lambda task, model, batch: torch.empty(1 << 60 if len(batch[0]) > 3 else 1)  # noqa: E731
        build(tmp_path, spy=spy, epochs=1).train()
        assert read_log(tmp_path)[-1]["out_of_memory"] > 0

    def test_evaluation_goes_on_from_the_piece_that_failed(self, tmp_path):
        def spy(task, model, batch):
            if len(batch[0]) > 1 and 4 in batch[1]:
                raise MemoryError

        scores = build(tmp_path, spy=spy, micro_batch_size=3).evaluate()
        assert scores == pytest.approx(build(tmp_path).evaluate())

    def test_a_run_in_which_nothing_fits_does_not_finish(self, tmp_path):
        executor = build(tmp_path, spy=self.beyond(0, MemoryError()))
        for verb in (executor.train, executor.evaluate):
            with pytest.raises(tb.Error, match="one sample does not fit"):
                verb()

    def test_a_users_own_batches_are_sliced_or_refused(self, tmp_path):
        def run(collate):
            def loss(model, batch):
                if len(batch["x"]) > 1:
                    raise MemoryError
                seen.extend(batch["names"])
                return model(batch["x"]).mean()

            data = [{"x": torch.ones(3), "names": str(n)} for n in range(4)]
            task = {"train": DataLoader(data, 4, collate_fn=collate), "loss": loss}
            simple(tmp_path / str(len(seen)), task=task).train()

        seen = []
        run(None)
        assert seen == list("0123")
        for odd in [{"x": torch.ones(4, 3), "edges": torch.ones(2, 9)}, {"x": torch.ones(6, 4, 3)}]:
            with pytest.raises(tb.ConfigError, match="cannot be divided"):
                run(lambda samples, odd=odd: odd)


class TestBadNumbers:
    def test_a_loss_that_is_not_finite_leaves_the_good_checkpoints(self, tmp_path):
        def loss(model, batch):
            return model(batch[0]).mean() * (math.nan if executor.step == 3 else 1)

        executor = simple(tmp_path, task={"loss": loss}, epochs=9, checkpoint_every_steps=1)
        with pytest.raises(tb.Error, match="the loss became nan at step 4, in task 't'"):
            executor.train()
        assert tb.Checkpoints(tmp_path / "checkpoints").steps() == [1, 2, 3]

    def test_nor_are_weights_saved_that_a_finite_loss_has_ruined(self, tmp_path):
        loss = lambda model, batch: (model(batch[0]) * 0).sqrt().sum()  # noqa: E731
        with pytest.raises(tb.Error, match="weights are not finite after step 1"):
            simple(tmp_path, task={"loss": loss}, checkpoint_every_steps=1).train()
        assert tb.Checkpoints(tmp_path / "checkpoints").steps() == []


class TestBestAndPatience:
    @pytest.mark.parametrize(
        ("mode", "scores", "best_epoch", "epochs"),
        [
            ("max", [1, 3, 2, 2, 9], 2, 4),
            ("min", [3, 1, 2, 2, 0], 2, 4),
            ("max", [5, 5, 5, 5, 5], 1, 3),  # a plateau
            ("max", [1, math.nan, 2, math.nan, 0, 9], 3, 5),
        ],
    )
    def test_the_run_stops_and_ends_with_the_best(self, tmp_path, mode, scores, best_epoch, epochs):
        weights = []
        keep = tb.Callback(lambda e: weights.append(copy.deepcopy(e.model)), every_epochs=1)
        options = {"mode": mode, "patience": 2, "keep_checkpoints": 1, "callbacks": [keep]}
        executor = scripted(tmp_path, scores, **options)
        assert executor.train()["t/score"] == scores[best_epoch - 1]
        assert executor.epoch == epochs
        expected = weights[best_epoch - 1].state_dict()
        torch.testing.assert_close(tb.load(tmp_path / "model.pt"), expected)
        results = json.loads(read(tmp_path / "results.json"))
        assert results.pop("scores")["t/score"] == scores[best_epoch - 1]
        assert results == {"format": "torchbucket.results", "version": 1, "step": 2 * best_epoch}

    def test_both_survive_a_resume(self, tmp_path):
        scripted(tmp_path, [5, 1], mode="max", patience=2).train()
        executor = scripted(tmp_path, [0, 0, 2, 9], mode="max", patience=2)
        assert executor.train()["t/score"] == 5
        assert executor.epoch == 3

    def test_the_old_best_stays_until_the_new_one_is_whole(self, server, config):
        config = tb.StoreConfig(
            endpoint=config.endpoint, credentials=config.credentials, max_attempts=1
        )
        options = {"mode": "max", "keep_checkpoints": 1, "config": config}
        scripted("s3://bucket/run", [1], **options).train()
        server.inject(Fault("error", "put", key="step-000000000004", times=None))
        with pytest.raises(tb.StoreError):
            scripted("s3://bucket/run", [1, 2], **options).train()
        (fresh := scripted("s3://bucket/run", [1], **options)).evaluate(checkpoint="best")
        expected = tb.load("s3://bucket/run/model.pt", config=config)
        torch.testing.assert_close(fresh.model.state_dict(), expected)

    def test_the_direction_comes_from_the_metric(self, tmp_path, capsys):
        scores = build(tmp_path, best=["kind/loss", "size/error"]).train()
        rows = [row for row in read_log(tmp_path) if "kind/loss" in row]
        best = min(rows, key=lambda row: row["kind/loss"] + row["size/error"])
        assert scores["kind/loss"] == best["kind/loss"]
        assert "test/kind/loss" in scores
        assert re.search(r"valid +test\nkind/loss +[\d.]+ +[\d.]+\n", capsys.readouterr().err)
        with pytest.raises(tb.ConfigError, match="say with mode"):
            build(tmp_path, best=["kind/loss", "kind/accuracy"])


class TestCallbacksAndLogs:
    def test_epochs_count_epochs_and_training_twice_doubles_nothing(self, tmp_path):
        calls = []
        callbacks = [
            tb.Callback(lambda e: calls.append(f"epoch {e.epoch}"), every_epochs=2),
            tb.Callback(lambda e: calls.append(f"step {e.step}"), every_steps=5),
        ]
        executor = simple(tmp_path, epochs=5, callbacks=callbacks)
        assert executor.train() == executor.train()
        assert calls == ["epoch 2", "step 5", "epoch 4", "step 10"]

    def test_a_long_log_stays_out_of_the_checkpoints(self, tmp_path, monkeypatch):
        monkeypatch.setattr("torchbucket.train.reporting._log_pages._ROWS_A_PAGE", 4)

        def steps_after(epochs):
            simple(tmp_path, epochs=epochs, log_every_steps=1).train()
            return [row["step"] for row in read_log(tmp_path)]

        assert steps_after(5) == [*range(1, 11)]
        assert steps_after(9) == [*range(1, 19)]
        history = tb.Checkpoints(tmp_path).load().state["run"][0]["history"]
        assert [row["step"] for row in json.loads(history["rows"])] == [17, 18]
        assert len(history["pages"]) == len(list(tmp_path.glob("checkpoints/log/*"))) == 4
        (tmp_path / "checkpoints/log" / history["pages"][1]).write_text("[]")
        with pytest.warns(UserWarning, match="missing or damaged, so the log lacks"):
            assert steps_after(10) == [1, 2, 3, 4, *range(9, 21)]
        assert steps_after(11) == [1, 2, 3, 4, *range(9, 23)]

    def test_validation_every_few_steps_changes_nothing(self, tmp_path):
        callbacks = [tb.Callback(tb.Executor.evaluate, every_steps=4)]
        build(tmp_path / "often", dropout=0.3, callbacks=callbacks).train()
        build(tmp_path / "plain", dropout=0.3).train()
        assert_same_weights(tmp_path / "often", tmp_path / "plain")
        steps = [row["step"] for row in read_log(tmp_path / "often") if "size/error" in row]
        assert steps == [4, 7, 8, 12, 14, 16, 20, 21]

    def test_every_format_reaches_the_bucket_with_each_step_once(self, server, config, tmp_path):
        def run(crash_at):
            def note(executor):
                if executor.step == crash_at:
                    executor._run.logs.write(executor._run.history.rows)  # as after a minute
                    raise KeyError
                return {"=run": crash_at}

            options = {"logs": ["jsonl", "csv", "tensorboard"], "log_every_steps": 1, "epochs": 2}
            options |= {"callbacks": [tb.Callback(note, every_steps=1)], "config": config}
            build("obs://bucket/run", **options, checkpoint_every_steps=4).train()

        with pytest.raises(KeyError):
            run(12)
        run(0)
        for key in server.keys():
            (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / key).write_bytes(server.get(key))
        expected = [(step, 12 if step <= 8 else 0) for step in range(1, 15)]
        assert [(row["step"], row["=run"]) for row in read_log(tmp_path / "run")] == expected
        table = csv.DictReader((tmp_path / "run/log.csv").read_text("utf-8-sig").splitlines())
        assert [(int(row["step"]), float(row["'=run"])) for row in table] == expected
        events = EventAccumulator(str(tmp_path / "run/tensorboard"), purge_orphaned_data=False)
        assert [(event.step, event.value) for event in events.Reload().Scalars("=run")] == expected
        assert [event.step for event in events.Scalars("size/error")] == [7, 14]

    def test_the_bar(self, tmp_path, capsys, monkeypatch):
        monkeypatch.setattr("torchbucket._util.progress._LOG_EVERY_S", 0)
        build(tmp_path, callbacks=[tb.Callback(lambda _: {"mine": 2}, every_steps=1)]).train()
        line = (
            r"Epoch 2/3  7/7 .*loss [\d.]+  [\d,]+ samples/s  \d+% waiting  mine 2.0000  kind/loss"
        )
        assert re.search(line, capsys.readouterr().err)


def test_distillation_moves_from_the_teacher_to_the_labels(tmp_path):
    teacher, model, slopes = Net(dropout=0.5).train(), Net(), []
    bias = model.heads["size"].bias

    def distill(model, teacher, batch):
        assert model.training
        assert not any(part.training for part in teacher.modules())
        assert not teacher(batch[0]).requires_grad
        return (10 * bias.sum() * 7, 7), bias.sum()

    note = tb.Callback(lambda _: slopes.append(float(bias.grad)), every_steps=1)
    task = {"teacher": teacher, "distill": distill, "valid": Points(3)}
    simple(tmp_path, model, task, epochs=2, callbacks=[note], micro_batch_size=3).train()
    assert slopes == pytest.approx([(1 - step / 4) * 10 + step / 4 for step in range(4)])


@pytest.mark.parametrize("name", ["w.pt", "model.safetensors"])
def test_pretrained_weights(server, config, tmp_path, capsys, name):
    source = Net()
    source.heads["kind"] = nn.Linear(8, 1000)
    weights = {f"module.{key}": value for key, value in source.state_dict().items()}
    tb.save(
        {"model": weights} if name == "w.pt" else weights, f"bos://bucket/{name}", config=config
    )
    uri = f"bos://bucket/{name.removesuffix('model.safetensors')}"
    (executor := simple(tmp_path, pretrained=uri, config=config)).train()
    assert torch.equal(executor.model.heads["size"].weight, source.heads["size"].weight)
    assert "of another shape: heads.kind.weight, heads.kind.bias" in capsys.readouterr().err
    with pytest.raises(tb.DataError, match=r"no weights .* fit the model"):
        simple(tmp_path / "other", nn.Linear(3, 3), pretrained=uri, config=config).train()
    server.delete(name)
    simple(tmp_path, pretrained=uri, config=config, epochs=2).train()  # a resume does not need it


def test_scores_weigh_every_sample_equally(tmp_path):
    model = nn.Linear(1, 1)
    data = [(torch.zeros(1), model.bias.detach() + n) for n in range(5)]
    task = {
        "valid": data,
        "loss": lambda model, batch: functional.mse_loss(model(batch[0]), batch[1]),
        "metrics": {"error": MeanAbsoluteError()},
        "metric_inputs": lambda model, batch: (model(batch[0]), batch[1]),
    }
    assert simple(tmp_path, model, task).evaluate() == pytest.approx({"t/loss": 6, "t/error": 2})


def test_a_metric_with_a_value_for_each_class(tmp_path):
    task = {"valid": Points(6), "metrics": {"recall": MulticlassRecall(3, average=None)}}
    scores = simple(tmp_path, task=task | {"metric_inputs": kind_inputs}).evaluate()
    assert list(scores) == ["t/loss", "t/recall/0", "t/recall/1", "t/recall/2"]


def test_an_exception_without_arguments_stays_itself(tmp_path):
    def loss(model, batch):
        raise RuntimeError

    executor = simple(tmp_path, task={"loss": loss, "valid": Points(1)})
    for verb in (executor.train, executor.evaluate):
        with pytest.raises(RuntimeError) as caught:
            verb()
        assert caught.value.args == ()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ({"train": []}, {}, "train of task 't' is empty"),
        ({"train": DataLoader(TensorDataset(torch.ones(3)), 4, drop_last=True)}, {}, "is empty"),
        ({"train": Points(3)}, {"drop_last": True}, "less than one batch"),
        ({"train": "bos://bucket/data"}, {}, "from_prefix"),
        ({"train": iter([1])}, {}, "map-style dataset or a DataLoader"),
        ({"loss": lambda model, batch: model(batch[0])}, {}, r"one number.*shape \(4, 3\)"),
        ({"loss": lambda model, batch: torch.ones(())}, {}, "no trainable weight"),
        ({"teacher": Net()}, {}, "both teacher and distill"),
        ({}, {"best": "t/accuracy"}, "no validation score"),
        ({}, {"patience": 2}, "need best"),
        ({}, {"scheduler": "cos"}, "scheduler must be one of"),
        ({}, {"callbacks": [print]}, "list of tb.Callback"),
        ({}, {"logs": ["xml"]}, "logs must be one of"),
        ({}, {"precision": "half"}, "precision must be one of"),
    ],
)
def test_mistakes_are_named(tmp_path, task, options, message):
    with pytest.raises(tb.ConfigError, match=message):
        simple(tmp_path, task=task, **options).train()
