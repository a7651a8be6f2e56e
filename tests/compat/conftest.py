import pytest

from support import TESTS, started


@pytest.fixture(autouse=True)
def _own_machine(tmp_path, monkeypatch):
    for name in ("cwd", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)


@pytest.fixture
def run(server):
    """`torchbucket run`, returning what it printed. A name alone is one of scripts/."""

    def run(*arguments, code=0, **variables):
        script = TESTS / "compat" / "scripts"
        arguments = [script / a if (script / str(a)).is_file() else a for a in arguments]
        with started(["-m", "torchbucket", "run", *arguments], server, **variables) as process:
            output, _ = process.communicate(timeout=900)
        assert process.returncode == code, output
        return output

    return run
