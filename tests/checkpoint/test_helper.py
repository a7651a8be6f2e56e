"""Large saves, which a helper process sends, and which ranks share."""

import dataclasses
import gc
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchbucket as tb
from support import KEYS, MIB, config_for, environment_for, logged, script, started, wait_until
from torchbucket import _counters
from torchbucket.checkpoint import _arena, _sharing
from torchbucket.checkpoint.layouts import _one_download
from torchbucket.testing import Fault
from training import succeed

URI = "s3://bucket/run"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def large(step, count=9):
    generator = torch.Generator().manual_seed(step)
    tensors = {f"w{n}": torch.rand(MIB + n, generator=generator) for n in range(count)}
    return tensors | {"step": step, "small": torch.tensor([step])}


def assert_saved(runs, step, count=9):
    checkpoint = runs.load()
    assert checkpoint.step == step
    torch.testing.assert_close(checkpoint.state, large(step, count), rtol=0, atol=0)


def helper_of(runs):
    return runs._snapshots._own.helper._process


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_helper_sends_a_growing_state_with_our_keys(backend, monkeypatch):
    monkeypatch.setattr("torchbucket.storage.gathering._helper.send_parts", None)  # here, not there
    runs = tb.Checkpoints(backend.root, config=backend.config)
    runs.prepare(large(0))
    runs.save(1, large(1))
    assert_saved(runs, 1)
    helper = helper_of(runs)
    runs.save(2, large(2, 12))
    assert_saved(runs, 2, 12)
    assert helper_of(runs) is helper
    assert "libtorch" not in Path(f"/proc/{helper.pid}/maps").read_text()
    del runs
    # A handled error's traceback may still hold it.
    wait_until(lambda: (gc.collect(), not is_running(helper.pid))[1])


def test_keys_from_a_function_are_renewed_and_failures_come_back(server):
    server.set_credentials("OLD", "old-secret")
    keys, before = [tb.Credentials("OLD", "old-secret")], tb.counters()
    runs = tb.Checkpoints(
        URI, config=config_for(server, credentials=lambda: keys[-1], max_attempts=3)
    )
    server.inject(Fault("late", "create_upload", delay_s=0.5))
    runs.save(1, large(1))
    wait_until(lambda: logged(server, "create_upload"))
    server.set_credentials("OLD", "old-secret", expired=True)
    keys.append(KEYS)
    assert_saved(runs, 1)
    assert (tb.counters() - before).bytes_sent > 36 * MIB
    server.inject(Fault("error", "put_part", times=None))
    runs.save(2, large(2))
    with pytest.raises(tb.UnavailableError, match="000002-") as caught:
        runs.wait()
    assert (caught.value.status, server.uploads()) == (500, [])


def test_the_helper_waits_for_keys_whose_renewal_is_late(server):
    server.set_credentials("OLD", "old-secret")
    keys = [tb.Credentials("OLD", "old-secret")]
    runs = tb.Checkpoints(URI, config=config_for(server, credentials=lambda: keys[-1]))
    server.inject(Fault("late", "create_upload", delay_s=0.3))
    runs.save(1, large(1))
    wait_until(lambda: logged(server, "create_upload"))
    server.set_credentials("OLD", "old-secret", expired=True)
    refused = []
    wait_until(lambda: refused.extend(logged(server, "put_part")) or len(refused) > 10, 20)
    keys.append(KEYS)
    assert_saved(runs, 1)


def test_a_save_outlives_its_helper_at_each_of_its_requests(server, config):
    runs, helpers = tb.Checkpoints(URI, config=config), []
    for step in range(5):  # as many as there are parts
        server.take_log()
        server.inject(Fault("late", "put_part", after=step, delay_s=600))
        runs.save(step, large(step))
        sent = []
        wait_until(lambda sent=sent: sent.extend(logged(server, "put_part")) or len(sent) >= 4)
        helpers.append(helper_of(runs))
        helpers[-1].kill()
        assert_saved(runs, step)
    assert (len(set(helpers)), server.uploads()) == (5, [])


def test_a_save_from_a_signals_handler_mixes_with_no_other(tmp_path, monkeypatch):
    runs, ready = tb.Checkpoints(tmp_path), _arena.Arena.make_ready

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        runs.save(3, large(3))
        ready(*arguments, **options)

    monkeypatch.setattr(_arena.Arena, "make_ready", interrupted)
    with pytest.warns(UserWarning, match="step 2 is not saved"):
        runs.save(2, large(2))
    assert_saved(runs, 3)
    runs.save(4, large(4))
    assert_saved(runs, 4)


SAVING = f"""
    import os, signal, time, torch, torchbucket as tb
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    runs = tb.Checkpoints({URI!r})
    runs.save(2, torch.ones(10 << 20))
    if not os.fork():  # as a loader's worker, which holds the helper's pipe
        time.sleep(2)
        os._exit(0)
    print(runs._snapshots._own.helper._process.pid, flush=True)
    runs.wait()
    print(runs._snapshots._own.helper.is_alive)
"""


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_helper_ends_with_the_job_and_not_with_a_signal(server, config, is_killed):
    (runs := tb.Checkpoints(URI, config=config)).save(1, large(1, 0))
    runs.wait()
    server.inject(Fault("late", "put_part", delay_s=600 if is_killed else 1))
    shared = set(os.listdir("/dev/shm"))
    with started(script(SAVING), server, start_new_session=True) as process:
        helper = int(process.stdout.readline())
        wait_until(lambda: logged(server, "put_part"))
        assert not [name for name in set(os.listdir("/dev/shm")) - shared if "torchbucket" in name]
        assert "/memfd:torchbucket" in Path(f"/proc/{helper}/maps").read_text()
        if is_killed:
            process.kill()
        for number in () if is_killed else (signal.SIGTERM, signal.SIGINT):
            os.killpg(process.pid, number)
            os.kill(helper, number)
        assert process.communicate()[0].split() == ["True"] * (not is_killed)
    wait_until(lambda: not is_running(helper))
    assert runs.steps() == [1] + [2] * (not is_killed)


def test_a_forked_child_has_memory_of_its_own(tmp_path, server):
    source = """
        import os, torch, torchbucket as tb
        from torchbucket.checkpoint import Snapshots
        copy = (snapshots := Snapshots()).take(torch.ones(10 << 20))
        if not os.fork():
            snapshots.take(torch.zeros(10 << 20))
            os._exit(0)
        assert os.wait()[1] == 0 and copy.all()
    """
    subprocess.run(
        [sys.executable, *script(source)],
        check=True,
        env=environment_for(server) | {"OMP_NUM_THREADS": "1"},
    )


def share_as_rank(config):
    _arena.SMALLEST_SHARED = _sharing.SMALLEST_SHARE = _one_download.SMALLEST_SHARED = MIB
    rank, runs, moved = torch.distributed.get_rank(), tb.Checkpoints(URI, config=config), []
    runs.prepare(large(0, 16))
    for step in (1, 2, 3):  # the same state, another, and none
        before = dataclasses.replace(_counters.local)  # these ranks are of one family
        if step < 3 or not rank:
            runs.save(step, large(step + 10 * rank * (step == 2), 16))
        runs.wait()
        torch.distributed.barrier()
        assert_saved(runs, step, 16)
        torch.distributed.barrier()
        counts = _counters.local - before
        moved.append([counts.bytes_sent >> 20, counts.bytes_received >> 20])
    print(json.dumps(moved))


def test_ranks_share_a_save_where_they_can_and_a_load(server, tmp_path):
    server.inject(Fault("late", "put_part", times=None, delay_s=1))  # so that none is late for it
    outputs = succeed(2, tmp_path, share_as_rank, config_for(server, part_size_mib=5))
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert [sent for sent, _ in second] == [29, 0, 0]
    assert [sent for sent, _ in first] == [35, 64, 64]
    assert all(64 <= a[1] + b[1] + 1 <= 66 for a, b in zip(first, second, strict=True))
    (key,) = (key for key in server.keys() if "000001-" in key)
    torch.testing.assert_close(torch.load(io.BytesIO(server.get(key))), large(1, 16))
