"""Several jobs on one folder: at the same time, and one after another."""

import contextlib
import itertools
import json
import shutil
import time
import warnings

import pytest

import torchbucket as tb
from support import FIXTURES, config_for, objects_under, run_python, script, started
from torchbucket.checkpoint import Snapshots, _owner
from torchbucket.checkpoint._health import check_health
from torchbucket.storage import connect, run
from torchbucket.testing import Fault

URI = "s3://bucket/run"
BEST = {"best": "loss", "mode": "min"}


@contextlib.contextmanager
def another_process():
    """Inside, this process knows nothing of its earlier saves, and forgets the new ones after."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_owner, "_claims", {})
        patch.setattr(_owner, "_jobs", {})
        yield


def save(runs, losses):
    """`losses` has the steps, in the order of saving."""
    for step, loss in losses.items():
        runs.save(step, {"loss": loss}, metrics=None if loss is None else {"loss": loss})
    runs.wait()
    return runs


def test_the_later_job_takes_over_and_the_earlier_changes_nothing(server, config):
    earlier = save(tb.Checkpoints(URI, keep=1, config=config), {1: 0.1})
    source = f"""
        import torchbucket as tb
        (runs := tb.Checkpoints({URI!r})).save(runs.load().step + 1, "later")
    """
    run_python(script(source), server)
    before = objects_under(server, "run/")
    for runs, step in [(earlier, 2), (earlier, 3), (tb.Checkpoints(URI, config=config), 3)]:
        with pytest.raises(tb.DataError, match=r"a later job \(process \d+ on .*\) has taken over"):
            save(runs, {step: 0.2})
    assert objects_under(server, "run/") == before
    again = tb.Checkpoints(URI, config=config)
    assert again.load().state == "later"
    assert save(again, {3: 0.3}).steps() == [1, 2, 3]


def test_the_save_itself_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("torchbucket.checkpoint._checkpoints._OWNER_WAIT_S", 60)
    earlier = save(tb.Checkpoints(tmp_path), {1: None})
    with another_process():
        save(tb.Checkpoints(tmp_path), {2: None})
    with pytest.raises(tb.DataError, match="taken over"):
        earlier.save(3, {})
    assert earlier.steps() == [1, 2]


def test_a_job_that_is_taken_over_during_its_upload_commits_nothing(server, config, monkeypatch):
    earlier = save(tb.Checkpoints(URI, keep=1, config=config), {1: None})
    store, _ = connect(URI, config)
    real_write = Snapshots.write

    def write_and_be_overtaken(*arguments):
        written = real_write(*arguments)
        server.put({"run/owner.json": (FIXTURES / "checkpoint-v1-b/owner.json").read_bytes()})
        run(store.create_upload, "run/step-000000000002-0123abcd/state.pt")
        return written

    monkeypatch.setattr(Snapshots, "write", write_and_be_overtaken)
    with pytest.raises(tb.DataError, match="taken over"):
        save(earlier, {2: None})
    assert (earlier.steps(), len(server.uploads())) == ([1], 1)


@pytest.mark.parametrize("saves_first", ["earlier", "later"])
def test_of_two_jobs_that_have_only_loaded_the_later_wins(tmp_path, saves_first):
    (earlier := tb.Checkpoints(tmp_path)).load()
    with another_process():
        (later := tb.Checkpoints(tmp_path)).load()
        later_process = _owner._claims, _owner._jobs
    if saves_first == "earlier":
        save(earlier, {1: 0.1})
    with another_process():
        _owner._claims, _owner._jobs = later_process
        save(later, {1: 0.2})
    with pytest.raises(tb.DataError, match="taken over"):
        save(earlier, {2: 0.1})
    assert earlier.load().state == {"loss": 0.2}


@pytest.mark.parametrize("loads", [False, True])
def test_a_killed_jobs_clock_cannot_hold_up_a_restart(tmp_path, loads):
    owner = json.loads((FIXTURES / "checkpoint-v1-b/owner.json").read_text()) | {"began_s": 1e12}
    (tmp_path / "owner.json").write_text(json.dumps(owner))
    runs = tb.Checkpoints(tmp_path)
    assert not (loads and runs.load())
    assert save(runs, {1: None}).steps() == [1]


def test_an_earlier_job_whose_clock_is_ahead_does_not_stop_the_later(server, config, monkeypatch):
    now = time.time
    earlier, later = (tb.Checkpoints(URI, config=config) for _ in range(2))
    with another_process(), monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() + 300)
        assert earlier.load() is None
        claims = _owner._claims
    server.configure(clock_offset_s=10)  # ten seconds pass
    assert later.load() is None
    with another_process():
        _owner._claims.update(claims)
        save(earlier, {1: None})
    assert save(later, {2: None}).steps() == [1, 2]
    with another_process(), pytest.raises(tb.DataError, match="has taken over"):
        save(earlier, {3: None})


def test_readers_and_a_second_object_take_nothing_over(server, config):
    runs = save(tb.Checkpoints(URI, config=config), {1: 0.1})
    server.take_log()
    with another_process():
        reader = tb.Checkpoints(URI, config=config, **BEST)
        assert (reader.load().step, reader.steps(), reader.best_step()) == (1, [1], 1)
        list(check_health(URI, config, verify=True))
    assert {request.operation for request in server.take_log()} <= {"get", "head", "list"}
    (second := tb.Checkpoints(URI + "/", config=config)).load()
    save(second, {2: None})
    assert save(runs, {3: None}).steps() == [1, 2, 3]


def test_keys_that_may_only_write_still_save(server, config, monkeypatch):
    def refuse(*_, **__):
        raise tb.AccessError("denied")

    with monkeypatch.context() as patch:
        for method in ("get", "scan", "list_uploads"):
            patch.setattr(type(connect(URI, config)[0]), method, refuse)
        with pytest.warns(UserWarning, match="pruning failed: denied"):
            save(tb.Checkpoints(URI, config=config), {1: None})
    assert tb.Checkpoints(URI, config=config).steps() == [1]


def test_after_a_roll_back_only_the_new_line_counts(tmp_path):
    runs = save(tb.Checkpoints(tmp_path, keep=2, **BEST), {5: 0.5, 100: 0.1, 10: 0.4})
    reopened = tb.Checkpoints(tmp_path)
    assert (reopened.load().step, reopened.steps(), reopened.best_step()) == (10, [5, 10], 10)
    save(runs, {20: 0.6, 30: 0.3, 40: 0.7, 50: 0.8})  # so that the record of step 10 is gone
    assert (runs.load().step, runs.steps(), runs.best_step()) == (50, [30, 40, 50], 30)
    assert reopened.load(100).state == {"loss": 0.1}
    states = {row.step: row.state for row in check_health(tmp_path, None, verify=False)}
    assert states == {30: "complete", 40: "complete", 50: "complete", 100: "abandoned"}
    assert save(runs, {110: 0.9}).steps() == [30, 50, 110]
    assert not list(tmp_path.glob("*100*"))


def test_a_roll_back_abandons_all_that_follows_the_step_it_loaded(tmp_path):
    runs = save(tb.Checkpoints(tmp_path, keep=None, **BEST), {10: 0.5, 50: 0.1, 100: 0.2})
    runs.load(10)
    assert (save(runs, {60: 0.4}).steps(), runs.best_step()) == ([10, 60], 60)
    assert save(runs, {100: 0.3}).steps() == [10, 60, 100]
    runs.load(10)  # as for scoring, and training goes on
    assert save(runs, {110: 0.3}).steps() == [10, 60, 100, 110]


def test_a_failed_save_does_not_forget_the_step_that_was_loaded(tmp_path):
    runs = save(tb.Checkpoints(tmp_path, keep=None, **BEST), {10: 0.5, 50: 0.1, 100: 0.2})
    runs.load(10)
    with pytest.raises(tb.ConfigError, match="could not be loaded"):
        (runs.save(59, {"path": tmp_path}), runs.wait())
    assert (save(runs, {60: 0.4}).steps(), runs.best_step()) == ([10, 60], 60)


@pytest.mark.parametrize("last", ["error", "lost_reply"])
def test_a_roll_back_that_is_killed_at_every_request_in_turn(server, last):
    config, outcomes = config_for(server, max_attempts=1), set()
    for spared in itertools.count():
        uri = f"{URI}{spared}"
        runs = save(tb.Checkpoints(uri, keep=1, config=config, **BEST), {5: 0.5, 100: 0.6})
        server.take_log()
        server.inject(Fault(last, after=spared), Fault("error", after=spared, times=None))
        with warnings.catch_warnings(), contextlib.suppress(tb.StoreError):
            warnings.simplefilter("ignore")
            save(runs, {10: 0.4})
        requests = server.take_log()
        server.inject()
        reopened = tb.Checkpoints(uri, config=config)
        outcomes.add((reopened.load().step, reopened.best_step(), *reopened.steps()))
        if len(requests) <= spared:
            break
    assert outcomes == {(100, 5, 5, 100), (10, 10, 5, 10), (10, 10, 10)}


@pytest.mark.parametrize("options", [{}, {"best": "other", "mode": "max"}])
@pytest.mark.filterwarnings("ignore:best='other' is not among")
def test_the_best_is_kept_by_a_job_that_does_not_ask_for_it(tmp_path, options):
    save(tb.Checkpoints(tmp_path, keep=1, **BEST), {1: 0.1, 2: 0.5})
    assert save(tb.Checkpoints(tmp_path, keep=1, **options), {3: 0.6, 4: None}).steps() == [1, 4]
    assert save(tb.Checkpoints(tmp_path, keep=1, **options), {5: 0.0, 6: 0.7}).steps() == [5, 6]


def test_without_best_metrics_keep_nothing(tmp_path):
    runs = save(tb.Checkpoints(tmp_path, keep=1), {1: 0.1, 2: 0.5})
    assert runs.steps() == [2]
    with pytest.raises(tb.ConfigError, match="needs Checkpoints"):
        runs.best_step()


def test_a_record_that_names_no_ranking_may_be_the_best(tmp_path):
    """Step 7 has a loss of 0.5."""
    folder = shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "copy")
    assert save(tb.Checkpoints(folder, keep=1), {8: 0.1, 9: 0.9}).steps() == [7, 9]
    assert save(tb.Checkpoints(folder, keep=1, **BEST), {10: 0.2}).steps() == [10]


def test_a_step_that_is_loaded_and_saved_again_keeps_its_metrics(tmp_path):
    save(tb.Checkpoints(tmp_path, **BEST), {1: 0.1})
    (runs := tb.Checkpoints(tmp_path, keep=1, **BEST)).load()
    assert save(runs, {1: None, 2: 0.5}).steps() == [1, 2]


def test_the_stored_owner_ranking_and_roll_back_still_open(tmp_path):
    """The fixture is steps 5, 100 and 10 in this order, with losses of 0.3, 0.1 and 0.4."""
    folder = shutil.copytree(FIXTURES / "checkpoint-v1-b", tmp_path / "copy")
    owner = json.loads((folder / "owner.json").read_text())
    runs = tb.Checkpoints(folder, keep=1)
    assert (runs.load().step, runs.steps(), runs.best_step()) == (10, [5, 10], 5)
    assert save(runs, {11: 0.5}).steps() == [5, 11]
    for change, message in [({}, "process 1 on host"), ({"version": 2}, "upgrade")]:
        (folder / "owner.json").write_text(json.dumps(owner | change))
        with pytest.raises(tb.DataError, match=message):
            save(runs, {12: 0.5})
        assert tb.Checkpoints(folder).load().step == 11


def test_a_runs_output_opens_as_its_checkpoints(tmp_path):
    output = shutil.copytree(FIXTURES / "executor-v1", tmp_path / "run")
    runs = tb.Checkpoints(output, keep=1, best="kind/loss", mode="min")
    assert (runs.load().step, runs.load(7).step, runs.steps()) == (11, 7, [7, 11])
    assert runs.best_step() == 7
    assert [row.step for row in check_health(output, None, verify=True)] == [7, 11]
    assert save(runs, {12: None}).load().step == 12
    assert tb.Checkpoints(output / "checkpoints").steps() == [7, 11]


def test_the_command_fails_on_a_folder_without_checkpoints(server):
    with started(["-m", "torchbucket", "checkpoints", "s3://bucket/typo"], server) as process:
        output = process.communicate()[0]
    assert process.returncode == 1
    assert output.startswith("Error: there are no checkpoints in s3://bucket/typo/ of tb.Run")
