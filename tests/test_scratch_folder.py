import os
import tempfile
from pathlib import Path

from torchbucket._util.scratch_folder import scratch_folder


def test_a_killed_job_s_folder_goes_and_a_living_one_s_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path(scratch_folder(), "living").touch()
    if not (pid := os.fork()):
        try:
            Path(scratch_folder(), "killed").touch()
        finally:
            os.kill(os.getpid(), 9)
    os.waitpid(pid, 0)
    assert sorted(path.name for path in tmp_path.rglob("files/*")) == ["killed", "living"]
    assert os.listdir(scratch_folder()) == []
    assert [path.name for path in tmp_path.rglob("files/*")] == ["living"]
