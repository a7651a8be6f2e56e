"""After any kill or failure, a restart gets whole files: in any format, behind any launcher."""

import io
import os
import shutil
import signal
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch

from support import (
    FIXTURES,
    free_port,
    make_tree,
    objects_under,
    run_python,
    started,
    tree_of,
    wait_until,
)
from torchbucket.job._doubts import Doubt, Notes
from torchbucket.job._output import Output
from torchbucket.job._writing import is_whole
from torchbucket.storage._selection import Selection
from torchbucket.testing import Fault

RUN = ["-m", "torchbucket", "run", "--output", "obs://bucket/out", "--output-dir", "results"]
OFTEN = ["--upload-every-s", "0.05"]
START = """
import contextlib, ctypes, multiprocessing, os, pathlib, signal, subprocess, sys, time
out, libc = pathlib.Path("results"), ctypes.CDLL(None)

@contextlib.contextmanager
def by_python(name):
    with open(out / name, "wb", 0) as file:
        yield file.write

@contextlib.contextmanager
def natively(name):
    descriptor = libc.creat(bytes(out / name), 0o644)
    try:
        yield lambda data: libc.write(descriptor, data, len(data))
    finally:
        libc.close(descriptor)

def save(opener, fail):
    with opener("state.xyz") as write, opener("new.xyz") as write_new:
        write(b"longer than its copy"), write_new(b"half")
        fail()

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def throw():
    raise MemoryError

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
PREPARE = """
import torchbucket as tb
job = tb.prepare(output="obs://bucket/out", output_dir="results", upload_every_s=0.05)
"""
KEPT = {"state.xyz": b"good"}
SET_ASIDE = {"state.xyz.unfinished": b"longer than its copy", "new.xyz.unfinished": b"half"}


@pytest.fixture(autouse=True)
def _a_good_copy(server):
    server.put({"out/state.xyz": b"good"})


def write_script(body, how="run"):
    Path("job.py").write_text(START + PREPARE * (how == "prepare") + textwrap.dedent(body))
    return ["job.py"] if how == "prepare" else [*RUN, *OFTEN, "job.py"]


def exit_code(arguments, server):
    with started(arguments, server) as process:
        print(process.communicate(timeout=100)[0])
    return process.returncode


def restart(config, folder="results"):
    os.makedirs(folder := os.path.abspath(folder), exist_ok=True)
    output = Output(folder, "obs://bucket/out", config)
    output.start(Selection(hidden=True))
    output.upload(is_end=True)
    return tree_of(folder)


def two_uploads_pass(server):
    for name in ("tick", "tock"):
        make_tree("results", {f"{name}.log": b"."})
        wait_until(lambda: f"out/{name}.log" in server.keys())  # noqa: B023
    return {"tick.log": b".", "tock.log": b"."}


IN_A_CHILD = """
    if __name__ == "__main__":
        context = multiprocessing.get_context("{}")
        (child := context.Process(target=save, args=(natively, throw))).start()
        child.join()
"""
FAILURES = {
    "with": ("save(by_python, throw)", 1),
    "native": ("save(natively, throw)", 1),
    "handled": ("try: save(natively, throw)\nexcept MemoryError: sys.exit(2)", 2),
    "handled earlier": ("with contextlib.suppress(MemoryError): save(natively, throw)\nexit(2)", 2),
    "crash report": ("try: save(by_python, throw)\nfinally: open(out / 'gone', 'w').close(); "
                     "os.unlink(out / 'gone')", 1),
    "signal": ("signal.signal(15, lambda *_: sys.exit())\n"
               "save(by_python, lambda: signal.raise_signal(15))", 0),
    "fork": (IN_A_CHILD.format("fork"), 0),
}  # fmt: skip


@pytest.mark.parametrize("how", ["prepare", "run"])
@pytest.mark.parametrize("failure", FAILURES)
def test_an_exception_closes_the_file(server, config, how, failure):
    body, code = FAILURES[failure]
    assert exit_code(write_script(body, how), server) == code
    assert objects_under(server, "out/") == KEPT | SET_ASIDE
    assert restart(config) == restart(config, "another machine") == KEPT


def test_a_spawned_rank_need_not_call_prepare(server):
    body = textwrap.dedent(IN_A_CHILD.format("spawn"))
    body = body.replace(":\n", ":" + textwrap.indent(PREPARE, "    "), 1)
    write_script(body)
    assert exit_code(["job.py"], server) == 0
    assert objects_under(server, "out/") == KEPT | SET_ASIDE


def test_uploads_go_by_while_the_script_cleans_up(server):
    body = """
        try:
            save(natively, throw)
        finally:
            job.upload()
            open("failing", "w").close()
            wait_for("go")
    """
    with started(write_script(body, "prepare"), server) as process:
        wait_until(Path("failing").exists)
        logs = two_uploads_pass(server)
        assert objects_under(server, "out/") == KEPT | logs
        Path("go").touch()
        assert process.wait(60) == 1
    assert objects_under(server, "out/") == KEPT | SET_ASIDE | logs


@pytest.mark.parametrize(
    ("failure", "code"),
    [("by_python, die", 0), ("natively, die", 1), ("natively, throw", 0)],
)
def test_a_launcher_that_is_slow_or_hides_the_failure(server, config, failure, code):
    write_script(f"save({failure})")
    waiting = "touch failed; while [ ! -e go ]; do sleep 0.02; done"
    Path("job.sh").write_text(f"{sys.executable} job.py; {waiting}; exit {code}")
    with started([*RUN, *OFTEN, "--no-redirect", "job.sh"], server) as process:
        try:
            wait_until(Path("failed").exists)
            logs = two_uploads_pass(server)
            assert objects_under(server, "out/") == KEPT | logs
        finally:
            Path("go").touch()
        assert process.wait(60) == code
    assert objects_under(server, "out/") == KEPT | SET_ASIDE | logs
    assert restart(config) == KEPT | logs


def test_a_rank_that_is_killed_behind_torchrun(server):
    write_script("""
        if os.environ["RANK"] == "1":
            time.sleep(60)
        (out / "earlier.xyz").write_text("whole")
        save(by_python, die)
    """)
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*RUN, *OFTEN, *torchrun, f"--master-port={free_port()}", "job.py"]
    assert exit_code(command, server) == 1
    assert objects_under(server, "out/") == KEPT | SET_ASIDE | {"earlier.xyz": b"whole"}


TWICE = """
    if os.path.exists("failed"):
        pathlib.Path("seen" + os.environ.get("RANK", "0")).write_text(
            str({path.name: path.read_bytes() for path in sorted(out.iterdir())})
        )
    elif os.environ.get("RANK", "0") == "0":
        (out / "earlier.xyz").write_text("whole")
        os.unlink(out / "epoch-1.ckpt")
        open("failed", "w").close()
        save(%s)
    else:
        time.sleep(60)
"""


@pytest.mark.parametrize(
    ("launcher", "failure"), [("torchrun", "by_python, die"), ("shell", "by_python, throw")]
)
def test_a_script_that_its_launcher_starts_again(server, launcher, failure):
    server.put({"out/epoch-1.ckpt": b"1"})
    write_script(PREPARE * (launcher == "shell") + textwrap.dedent(TWICE % failure))
    Path("job.sh").write_text(f"until {sys.executable} job.py; do :; done")
    torchrun = ["torchrun", "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", "job.py"]
    assert exit_code([*RUN, *(["job.sh"] if launcher == "shell" else torchrun)], server) == 0
    whole = {"earlier.xyz": b"whole", "epoch-1.ckpt": b"1"} | KEPT
    assert {path.read_text() for path in Path().glob("seen*")} == {str(whole)}
    assert objects_under(server, "out/") == whole | SET_ASIDE


def test_a_script_does_not_start_again_without_its_whole_files(server):
    write_script("assert os.path.getsize(out / 'state.xyz') == 4\nsave(by_python, throw)")
    server.inject(Fault("refuse", "get", key="state.xyz", code="AccessDenied", after=1))
    Path("job.sh").write_text(f"{sys.executable} job.py; " * 3)
    with started([*RUN, "job.sh"], server) as process:
        output = process.communicate(timeout=100)[0]
    assert output.count("cannot start again") == 1
    assert (output.count("\nMemoryError"), output.count("AssertionError")) == (2, 0)


def test_a_next_step_or_a_helper_is_no_restart(server):
    write_script("""
        if sys.argv[1] == "fail":
            save(by_python, throw)
        for _ in range(2):
            subprocess.run([sys.executable, "-c", "1 / 0"])
        assert (out / "new.xyz").read_text() == "half"
    """)
    Path("job.sh").write_text(f"{sys.executable} job.py fail; {sys.executable} job.py report")
    assert exit_code([*RUN, "job.sh"], server) == 0


def test_a_restart_after_the_whole_job_was_killed(server, config):
    body = """
        (out / "earlier.xyz").write_text("whole")
        (out / "scores.csv").write_text("a,1")
        job.upload()
        with by_python("scores.csv") as write, by_python("train.log") as log:
            write(b"b"), log(b"line")
            save(by_python, die)
    """
    assert exit_code(write_script(body, "prepare"), server) == -signal.SIGKILL
    whole = KEPT | {"earlier.xyz": b"whole", "scores.csv": b"a,1", "train.log": b"line"}
    assert restart(config) == whole
    assert objects_under(server, "out/") == whole | SET_ASIDE | {"scores.csv.unfinished": b"b"}


SUCCESSES = {
    "renamed before a failure": """
        with natively("temporary") as write:
            write(b"new")
        os.replace(out / "temporary", out / "state.xyz")
        throw()
    """,
    "exit from a handler, as click does": """
        try:
            (out / "state.xyz").write_text("new")
            raise RuntimeError
        except RuntimeError:
            sys.exit(0)
    """,
    "by a pool, which kills its workers": """
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply((out / "state.xyz").write_text, ["new"])
    """,
    "beside a helper that fails": """
        (out / "state.xyz").write_text("new")
        subprocess.run([sys.executable, "-c", "1 / 0"])
    """,
    "beside a helper that is killed": """
        helper = subprocess.Popen([sys.executable, "-uc", "print(); input()"], stdin=-1, stdout=-1)
        helper.stdout.readline()
        with natively("state.xyz") as write:
            write(b"new")
        helper.kill(), helper.wait()
    """,
}


@pytest.mark.parametrize("case", SUCCESSES)
def test_a_finished_file_gets_its_name(server, case):
    write_script(SUCCESSES[case])
    assert exit_code([*RUN, "job.py"], server) == int("throw" in SUCCESSES[case])
    assert objects_under(server, "out/") == {"state.xyz": b"new"}


def test_a_script_that_does_all_its_work_in_a_handler(server):
    body = """
        try:
            open("no checkpoint")
        except FileNotFoundError:
            (out / "state.xyz").write_text("new")
            wait_for("go")
    """
    with started(write_script(body, "prepare"), server):
        wait_until(lambda: server.get("out/state.xyz") == b"new")


def saved(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def test_a_whole_torch_file_needs_no_other_proof(server):
    Path("whole.pt").write_bytes(whole := saved(torch.nn.Linear(2, 2)))
    body = "with natively('last.pt') as write: write(open('whole.pt', 'rb').read())\ndie()"
    assert exit_code(write_script(body), server) == 137
    assert objects_under(server, "out/") == KEPT | {"last.pt": whole}


def test_what_the_content_proves():
    model = torch.nn.Linear(2, 2)
    whole = saved({"model": model.state_dict(), "more": [model, {1}, torch.float16, b"\xff"]})
    with zipfile.ZipFile(io.BytesIO(whole)) as old, zipfile.ZipFile("no tensor", "w") as new:
        for name in old.namelist():
            if not name.endswith("data/1"):
                new.writestr(name, old.read(name))
    with pytest.raises(TypeError, match="pickle"):
        torch.save([model, sys.stdout], "not pickled")
    with zipfile.ZipFile("another zip", "w") as archive:
        archive.writestr("a.npy", b"1")
    make_tree(".", {"whole": whole, "no end": whole[:-30], "other": b"1"})
    assert {name: is_whole(name) for name in os.listdir()} == {
        "whole": True,
        **dict.fromkeys(["no tensor", "not pickled", "no end"], False),
        **dict.fromkeys(["another zip", "other"], None),
    }


def test_the_notes_leave_a_script_as_it_was(server):
    body = """
        import pickle
        assert pickle.loads(pickle.dumps([sys.exit, os._exit])) == [sys.exit, os._exit]
        os.closerange(3, 100)
        with open(out / "state.xyz", "w") as file, open(out / "second.xyz", "w"):
            file.write("new")
    """
    run_python(write_script(body), server)
    assert tree_of("results") == {"state.xyz": b"new", "second.xyz": b""}


def test_a_stored_note_of_version_1(tmp_path):
    """Its process ended with an exception between the seconds 1000.5 and 1001.5."""
    shutil.copytree(FIXTURES / "job-notes-v1", tmp_path / "notes")
    doubts, found = Notes(str(tmp_path / "notes"), ".").read(0), []
    for seconds in (999.25, 1001.25, 1003.25):
        os.utime(make_tree(tmp_path, {"file": b""}) / "file", (seconds, seconds))
        found.append(doubts.about(str(tmp_path / "file")))
    assert found == [Doubt.NONE, Doubt.FOR_GOOD, Doubt.NONE]
