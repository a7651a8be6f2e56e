import pytest


@pytest.fixture(autouse=True)
def _own_machine(tmp_path, monkeypatch):
    """An empty working folder, and no notes from other tests."""
    for name in ("cwd", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr("torchbucket.job._places._SCRATCH", str(tmp_path / "cwd"))
