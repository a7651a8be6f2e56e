"""Kill it anywhere and get the same model, in every home. `-m slow` runs all the cases."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from samples import numbered
from support import TESTS, environment_for, free_port, logged

HOMES = ["lightning", "trainer", "accelerate", "plain", "executor"]
STEPS = 18  # three epochs of six batches, with a checkpoint after every second


class Outcome(NamedTuple):
    batches: list  # over all ranks
    weights: list
    fetched: int
    log: str


@pytest.fixture(scope="session")
def launcher():
    command = [sys.executable, TESTS / "integrations/homes.py"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as process:
        yield process


@pytest.fixture
def run(launcher, server, tmp_path):
    server.put(numbered(24))

    def run(home, ranks=1, afresh=False, **options):
        for key in server.keys() if afresh else ():
            if key.startswith("run/"):
                server.delete(key)
        server.take_log()
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        variables = environment_for(server) | {"MASTER_PORT": str(free_port())}
        order = {"home": home, "folder": str(folder), "ranks": ranks, "variables": variables}
        print(json.dumps(order | options), file=launcher.stdin)
        codes = json.loads(launcher.stdout.readline())
        log = "".join(path.read_text() for path in sorted(folder.glob("log-*")))
        assert set(codes) == {{None: 0, "term": 75}.get(options.get("stop"), -9)}, log
        traces = [path.read_text().splitlines() for path in sorted(folder.glob("trace-*"))]
        batches = [
            [n for p in parts for n in json.loads(p)] for parts in zip(*traces, strict=False)
        ]
        weights = [json.loads(path.read_text()) for path in sorted(folder.glob("weights-*"))]
        fetched = sum(request.key.startswith("d/") for request in logged(server, "get"))
        return Outcome(batches, weights, fetched, log)

    return run


def cases(quick, *names):
    """All of `names` in every home, of which only the `quick` ones run by default."""
    marks = {True: [], False: [pytest.mark.slow]}
    return [pytest.param(h, *n, marks=marks[n in quick]) for h in HOMES for n in names]


MID_EPOCH, LAST_BATCH, SIGNAL = ("kill", 10, 8), ("kill", 13, 12), ("term", 9, 9)
UPLOAD, SIGNAL_AT_END = ("upload", 10, 8), ("term", 12, 12)
STOPS = [MID_EPOCH, LAST_BATCH, SIGNAL, UPLOAD, SIGNAL_AT_END, ("kill", 2, 0), ("kill", 12, 10)]
CASES = [(*stop, *size) for stop in STOPS for size in [(1, 0), (1, 2), (2, 1)]]
QUICK = [(*MID_EPOCH, 1, 0), (*LAST_BATCH, 1, 0), (*UPLOAD, 1, 0), (*SIGNAL, 2, 1)]


@pytest.mark.parametrize(("home", "stop", "at", "done", "ranks", "workers"), cases(QUICK, *CASES))
def test_the_same_command_again_gives_the_same_model(run, home, stop, at, done, ranks, workers):
    size = {"ranks": ranks, "workers": workers}
    unbroken = run(home, **size)
    assert [sorted(sum(unbroken.batches[n : n + 6], [])) for n in (0, 6, 12)] == [[*range(24)]] * 3
    assert unbroken.batches[:6] != unbroken.batches[6:12]
    run(home, afresh=True, stop=stop, at=at, **size)
    resumed = run(home, **size)
    # An upload may also die while it is still that of the checkpoint before.
    assert STEPS - len(resumed.batches) in ((done, done - 2) if stop == "upload" else (done,))
    assert resumed.batches == unbroken.batches[-len(resumed.batches) :]
    assert resumed.fetched == 4 * len(resumed.batches)
    assert resumed.weights == unbroken.weights
    again = run(home, **size)
    assert (again.batches, again.weights) == ([], unbroken.weights)


@pytest.mark.parametrize(("home", "stop", "at", "done"), cases([MID_EPOCH], MID_EPOCH, LAST_BATCH))
def test_one_rank_goes_on_with_the_batches_of_two(run, home, stop, at, done):
    unbroken = run(home)
    run(home, ranks=2, afresh=True, stop=stop, at=at, workers=1)
    assert run(home).batches == unbroken.batches[done:]


def assert_resumes(run, home, stops, is_exact=True, **options):
    """Each of `stops` is a run of its own, and counts its batches from its own start."""
    unbroken, seen = run(home, **options), []
    for number, (stop, at) in enumerate(stops):
        seen.append(run(home, afresh=not number, stop=stop, at=at, **options).batches)
    last = run(home, **options)
    assert 0 < len(last.batches) < len(unbroken.batches) - 1
    assert last.batches == unbroken.batches[-len(last.batches) :]
    for batches in seen:
        assert str(batches)[1:-1] in str(unbroken.batches)
    assert last.weights == unbroken.weights or not is_exact
    return last


@pytest.mark.slow
@pytest.mark.parametrize("home", [*HOMES, "accelerate alone"])
def test_four_ranks_add_up_in_the_same_order_after_a_resume(run, home):
    assert_resumes(run, home, [("kill", 10)], ranks=4)


AT_EPOCH_ENDS = {"saver": {}}
LIGHTNING = {
    "at the ends of epochs": AT_EPOCH_ENDS,
    "estimated_stepping_batches": {"estimate": True},
    "validation at the end": {"validate": True},
    "validation, saved at the end": {"validate": True, **AT_EPOCH_ENDS},
    "validation in mid-epoch": {
        "validate": True, "trainer": {"val_check_interval": 3}, "saver": {},
    },
    "accumulation": {"accumulate": 2, "saver": {"every_n_train_steps": 1}},
    "half accumulated": {
        "accumulate": 2, "validate": True, "trainer": {"val_check_interval": 1}, "saver": {},
    },
    "limit_train_batches": {"trainer": {"limit_train_batches": 4, "max_epochs": 4}},
    "max_steps": {"trainer": {"max_steps": 17, "max_epochs": -1}, **AT_EPOCH_ENDS},
    "reloading": {"trainer": {"reload_dataloaders_every_n_epochs": 1}, "estimate": True},
    "several loaders": {"several": True},
    "stream": {"stream": True, "workers": 2, "saver": {"every_n_train_steps": 1}},
    "stream at the ends of epochs": {"stream": True, **AT_EPOCH_ENDS},
    "stateful stream": {"stream": "stateful", "workers": 2, "saver": {"every_n_train_steps": 1}},
}  # fmt: skip


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", LIGHTNING)
def test_lightning_resumes_twice(run, case, ranks):
    assert_resumes(run, "lightning", [("kill", 7), ("kill", 4)], ranks=ranks, **LIGHTNING[case])


@pytest.mark.parametrize("case", LIGHTNING)
def test_lightning_finds_the_right_samples_with_nothing_added(run, case):
    options = LIGHTNING[case] | {"exact": False, "is_exact": False}
    assert_resumes(run, "lightning", [("kill", 7), ("kill", 4)], **options)


@pytest.mark.parametrize("home", HOMES[:4])
def test_a_signal_waits_for_accumulated_gradients(run, home):
    assert len(assert_resumes(run, home, [("term", 7)], accumulate=3).batches) == 9


@pytest.mark.parametrize("home", ["accelerate", "trainer"])
def test_a_stream_is_divided_only_once(run, home):
    batches = run(home, ranks=2, stream=True).batches
    assert sorted(sum(batches[:6], [])) == [*range(24)]
    assert batches == run(home, afresh=True, stream=True).batches
    run(home, afresh=True, stream=True, stop="kill", at=10)
    assert run(home, stream=True).batches == batches[8:]


def test_accelerates_own_state_lies_in_the_bucket(run, server):
    assert len(assert_resumes(run, "accelerate alone", [("kill", 10)], ranks=2).batches) == 10
    assert {key.split("/")[1] for key in server.keys() if key[0] == "r"} == {"checkpoint-9"}


def test_the_executor_skips_a_users_loader_unread(run):
    resumed = assert_resumes(run, "executor", [("kill", 10)], own_loader=True)
    assert resumed.fetched == 4 * len(resumed.batches) == 40


def test_the_trainer_keeps_a_steps_samples_when_ranks_go(run):
    unbroken = run("trainer", ranks=2)
    run("trainer", ranks=2, afresh=True, stop="kill", at=10)
    resumed = run("trainer", batch=2)
    assert sum(resumed.batches, []) == sum(unbroken.batches[8:], [])
    assert "Accumulating 2 batches" in resumed.log


def test_the_trainer_prunes_and_ends_with_the_best(run, server):
    arguments = {"save_total_limit": 2, "load_best_model_at_end": True, "eval_steps": 2}
    arguments |= {"metric_for_best_model": "loss", "greater_is_better": True}  # so an early one
    arguments["eval_strategy"] = "steps"
    resumed = assert_resumes(run, "trainer", [("kill", 14)], arguments=arguments)
    best = resumed.log.split("BEST bos://bucket/run/")[1].split()[0]
    assert int(best.partition("-")[2]) < 12
    assert {key.split("/")[1] for key in server.keys() if key[0] == "r"} == {best, "checkpoint-18"}


def test_the_trainer_with_max_steps_and_a_local_output(run, tmp_path):
    arguments = {"max_steps": 10, "output_dir": str(tmp_path / "output")}
    unbroken = run("trainer", arguments={"max_steps": 10})
    run("trainer", stop="kill", at=8, arguments=arguments)
    (tmp_path / "output/checkpoint-6/trainer_state.json").write_text("{")  # as after a kill
    resumed = run("trainer", arguments=arguments)
    assert (resumed.batches, resumed.weights) == (unbroken.batches[4:], unbroken.weights)
    assert run("trainer", arguments=arguments).batches == []
