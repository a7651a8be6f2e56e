import pytest
import torch

import torchbucket as tb
from image_runs import command, succeeds
from support import logged


def saved(uri, config=None):
    checkpoints = tb.Checkpoints(uri, keep=None, best="score", mode="max", config=config)
    for step, score in {1: 0.2, 2: 0.5, 3: 0.9, 4: 0.4}.items():
        checkpoints.save(step, {"w": torch.full((50_000,), step)}, metrics={"score": score})
    checkpoints.wait()
    return tb.Checkpoints(uri, keep=None, config=config)


def test_scores_are_read_without_tensors(server, config):
    checkpoints = saved("s3://bucket/c", config)
    server.take_log()
    assert (checkpoints.metrics(), checkpoints.metrics(3)) == ({"score": 0.4}, {"score": 0.9})
    assert {request.key[-5:] for request in logged(server, "get")} == {".json"}
    with pytest.raises(tb.NotFoundError, match=r"no step 9; it has \[1, 2, 3, 4\]"):
        checkpoints.metrics(9)
    with pytest.raises(tb.NotFoundError, match="empty/ has no checkpoint"):
        tb.Checkpoints("s3://bucket/empty", config=config).metrics()


def test_rewinding_loses_nothing_and_deleting_revives_nothing(tmp_path):
    checkpoints = saved(tmp_path)
    assert checkpoints.rewind(2) == [3, 4]
    assert (checkpoints.steps(), checkpoints.best_step(), checkpoints.load().step) == ([1, 2], 2, 2)
    assert checkpoints.load(4).state["w"][0] == 4
    with pytest.raises(tb.ConfigError, match="is abandoned"):
        checkpoints.rewind(3)
    checkpoints.delete(2)
    assert checkpoints.steps() == [1]
    with pytest.raises(tb.ConfigError, match=r"steps \[3, 4\] would count again"):
        checkpoints.delete(1)
    assert len(list(tmp_path.glob("step-*/state.pt"))) == 3


def test_the_command(tmp_path):
    saved(tmp_path)
    assert [line[-6:] == "(best)" for line in succeeds("checkpoints", tmp_path).splitlines()] == [
        n == 3 for n in range(5)
    ]
    status, _, err = command("checkpoints", tmp_path, "--delete", 1, "--delete", 7)
    assert (status, "no step 7" in err, tb.Checkpoints(tmp_path).steps()) == (1, True, [1, 2, 3, 4])
    (tmp_path / "step-000000000001.json").write_text("{")
    out = succeeds("checkpoints", tmp_path, "--delete", 1, "--rewind", 2)
    assert [line.split()[3] for line in out.splitlines()[3:]] == ["complete", *["abandoned"] * 2]
    succeeds("checkpoints", tmp_path, "--delete", 2, "--delete", 3, "--delete", 4)
    assert list(tmp_path.glob("step-*")) == []
