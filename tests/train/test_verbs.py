"""evaluate, predict, deploy and check from Python."""

import csv
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import torchbucket as tb
from support import read
from training import Net, Points, assert_same_weights, build


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    output = tmp_path_factory.mktemp("trained")
    return output, build(output, best="size/error", mode="max").train()


def echoing(output, **options):
    task = tb.Task("t", train=[0], loss=print, collate_fn=list, predict=lambda _, rows: rows)
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 1)
    return tb.Executor(model, [task], optimizer=optimizer, output=output, batch_size=2, **options)


def test_a_new_executor_uses_the_best_checkpoint_unless_told_otherwise(trained):
    executor = build(trained[0], best="size/error", mode="max")
    assert executor.evaluate().items() <= trained[1].items()
    assert executor.evaluate("test") == {k[5:]: v for k, v in trained[1].items() if "test" in k}
    last = executor.evaluate(task="size", checkpoint="last")
    assert last == executor.evaluate(task="size", checkpoint=21)
    assert list(last) == ["size/loss", "size/error"]
    assert last["size/error"] < trained[1]["size/error"]


def test_a_missing_checkpoint_is_an_error(trained, tmp_path):
    with pytest.raises(tb.NotFoundError, match="has no checkpoint"):
        build(tmp_path).evaluate(checkpoint="best")
    with pytest.raises(tb.NotFoundError, match="has no step 5"):
        build(trained[0]).deploy(checkpoint=5)


def test_a_checkpoint_is_not_used_under_other_classes(trained, monkeypatch):
    monkeypatch.setattr(Points, "classes", ("low", "high", "middle"))
    with pytest.raises(tb.DataError, match=r"tasks.kind.classes was"):
        build(trained[0]).evaluate()


def test_predictions_keep_their_order(trained, server, config):
    executor = build(trained[0], num_workers=2, micro_batch_size=4, config=config)
    rows = executor.predict(Points(40), task="kind")
    expected = executor.model(
        torch.stack([sample[0] for sample in map(Points(40).__getitem__, range(40))])
    )
    torch.testing.assert_close(torch.tensor(rows), expected)
    executor.predict(Points(40), "bos://bucket/out.jsonl", task="kind")
    assert list(map(json.loads, server.get("out.jsonl").splitlines())) == rows
    with pytest.raises(tb.ConfigError, match=r"\['kind', 'size'\], with task= or --task"):
        executor.predict(Points(1))


def test_text_stays_text_in_every_format(tmp_path):
    texts = ["猫\t\n\\", "=1+1", "-3.5", "-", "@x", 'a,"b"']
    rows = [{"text": text, "n": -1} for text in texts]
    for suffix in ("jsonl", "csv", "tsv"):
        echoing(tmp_path).predict(rows, tmp_path / f"out.{suffix}")
    assert list(map(json.loads, read(tmp_path / "out.jsonl").splitlines())) == rows
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        cells = [row["text"] for row in csv.DictReader(file)]
    assert cells == ["猫\t\n\\", "'=1+1", "-3.5", "-", "'@x", 'a,"b"']
    assert read(tmp_path / "out.tsv").decode().splitlines()[:2] == ["猫\\t\\n\\\\\t-1", "'=1+1\t-1"]


def test_a_failed_prediction_leaves_the_old_file(tmp_path):
    (tmp_path / "out.jsonl").write_text("old")
    with pytest.raises(tb.ConfigError, match="only numbers, text"):
        echoing(tmp_path).predict([1, 2, {3}], tmp_path / "out.jsonl")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_deploying_a_model_of_ones_own(tmp_path):
    description = {"model": {"name": "training:Net", "args": {"dropout": 0.5}}, "words": ["猫"]}
    (executor := build(tmp_path, dropout=0.5, description=description)).train()
    folder = executor.deploy()
    with pytest.raises(tb.ConfigError, match=r"would import and call 'training:Net'.*trust=True"):
        tb.load_model(folder)
    for deployed in (tb.load_model(folder, trust=True), tb.load_model(folder, model=Net(0.5))):
        assert deployed.predict(Points(9), task="kind", batch_size=6) == executor.predict(
            Points(9), task="kind"
        )
        assert (deployed.classes["kind"], deployed.description) == (
            list(Points.classes),
            description,
        )
    weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
    torch.testing.assert_close(weights, dict(executor.model.state_dict()))
    with pytest.raises(tb.DataError, match="cannot load the model"):
        tb.load_model(folder, model=nn.Linear(1, 1))


def test_what_is_no_deployed_model(tmp_path):
    with pytest.raises(tb.NotFoundError, match="torchbucket deploy"):
        tb.load_model(tmp_path)
    for metadata, message in [
        (None, "not written by"),
        ({"torchbucket": '{"format": "torchbucket.model", "version": 2}'}, "upgrade"),
    ]:
        safetensors.torch.save_file({}, tmp_path / "model.safetensors", metadata)
        with pytest.raises(tb.DataError, match=message):
            tb.load_model(tmp_path)


def test_an_onnx_file_that_differs_from_the_model_is_not_written(tmp_path):
    (executor := build(tmp_path)).model.register_forward_hook(
        lambda model, inputs, output: output + 1 if torch.onnx.is_in_onnx_export() else output
    )
    with pytest.raises(tb.Error, match="differs from PyTorch's"):
        executor.deploy(onnx=True)
    assert not list(tmp_path.iterdir())


def test_check_reports_and_changes_nothing(tmp_path, monkeypatch):
    options = {"norm": True, "sizes": (22, 14), "dropout": 0.3, "scheduler": "linear", "warmup": 2}
    executor = build(tmp_path / "checked", **options)
    with monkeypatch.context() as patch:
        good = Points.__getitem__
        patch.setattr(Points, "__getitem__", lambda self, n: 1 / 0 if n == 15 else good(self, n))
        report = executor.check()
    assert not report.is_clean
    assert report.splits["train/kind"].labels == {"low": 7, "middle": 7, "high": 7}
    assert "train/kind: 22 samples, 1 bad" in str(report)
    assert "bad: sample 15 of Points: ZeroDivisionError" in str(report)
    assert list(report.losses) == ["kind", "size"]
    assert not list(tmp_path.iterdir())
    executor.train()
    build(tmp_path / "plain", **options).train()
    assert_same_weights(tmp_path / "checked", tmp_path / "plain")


def test_the_best_checkpoint_is_not_given_up_unasked(trained):
    with pytest.raises(tb.DataError, match=r'best was "size/error".*mode was "max"'):
        build(trained[0], epochs=9).train()


def test_a_callback_cannot_roll_training_back(tmp_path):
    deploy = tb.Callback(lambda executor: executor.deploy(checkpoint="last"), every_epochs=1)
    with pytest.raises(tb.ConfigError, match="cannot name a checkpoint"):
        build(tmp_path, callbacks=[deploy]).train()


@pytest.mark.parametrize("wrap", [lambda x: {"a": x, "b": x}, lambda x: (x, x)])
def test_predictions_of_a_model_with_several_outputs(tmp_path, wrap):
    rows = (executor := build(tmp_path)).predict(Points(2), task="kind")
    executor.model.register_forward_hook(lambda model, inputs, output: wrap(output))
    assert executor.predict(Points(2), task="kind") == json.loads(json.dumps(list(map(wrap, rows))))
