"""A store that goes away is waited for, by every worker, quietly on the wire and not on stderr."""

import multiprocessing
import threading

import pytest

import torchbucket as tb
from support import config_for, free_port, read, wait_until, write
from torchbucket.storage import Future, connect, run, run_all
from torchbucket.storage.backends import _client
from torchbucket.storage.http import _outage
from torchbucket.testing import Fault, Server


def attempts_made(config, answers=None):
    """Try a bucket that nobody has used. Runs in a worker, too."""
    _client.backoff_s, usual = lambda failures: 0.0, _client.backoff_s
    try:
        write("s3://second/k", b"", config)
    except tb.Error as error:
        outcome = str(error)
    finally:
        _client.backoff_s = usual
    return answers.put(outcome) if answers else outcome


def in_worker(method, config):
    context = multiprocessing.get_context(method)
    worker = context.Process(target=attempts_made, args=(config, answers := context.Queue()))
    worker.start()
    try:
        return answers.get(timeout=120)
    finally:
        worker.join()


@pytest.fixture
def tells_early(monkeypatch):
    monkeypatch.setattr(_outage, "_TELL_AFTER_S", 0.3)
    monkeypatch.setattr(_outage, "_FIRST_SILENCE_S", 0.3)


def heard(capfd, words, lines):
    lines += capfd.readouterr().err.splitlines()
    return any(words in line for line in lines)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_one_worker_reached_is_waited_for_by_all(method):
    with Server(port=free_port()) as server:
        config = config_for(server)
        assert "NoSuchBucket" in in_worker(method, config)  # a refusal is an answer too
    assert "after 16 attempts" in in_worker(method, config)
    assert "after 16 attempts" in attempts_made(config)
    mistyped = config_for(server, endpoint=f"http://127.0.0.1:{free_port()}")
    assert "after 4 attempts" in attempts_made(mistyped)


def test_more_attempts_than_usual_are_made_from_the_start(server):
    config = config_for(server, endpoint=f"http://127.0.0.1:{free_port()}", max_attempts=20)
    assert "after 20 attempts" in attempts_made(config)


def test_few_probes_one_notice_and_then_all_goes_on(server, tells_early, capfd):
    server.put({"k": b"data"})
    server.put({"k": b"data"}, bucket="second")
    config, lines, results = config_for(server, max_requests=8), [], []

    def work(bucket):
        store, key = connect(f"s3://{bucket}/k", config)
        results.extend(data for _, data in run_all(Future(store.get, key, 4) for _ in range(300)))

    server.inject(Fault("refuse", status=502, times=None))
    threads = [threading.Thread(target=work, args=[bucket]) for bucket in ("bucket", "second")]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: heard(capfd, "waiting for", lines))
        sent = len(server.take_log())
    finally:
        server.inject()
        for thread in threads:
            thread.join()
    assert results == [b"data"] * 600
    assert sent < 100
    assert heard(capfd, "is back", lines)
    waiting, back = lines
    assert waiting.startswith(f"torchbucket: waiting for {server.endpoint}, the store of s3://")
    assert waiting.endswith("HTTP 502")
    assert back.startswith(f"torchbucket: {server.endpoint} is back after")


def test_a_store_that_falls_silent_is_reported_before_the_time_out(server, tells_early, capfd):
    server.put({"k": b"data"})
    server.inject(Fault("late", "get", delay_s=1.5))
    assert read("s3://bucket/k", config_for(server)) == b"data"
    waiting, back = capfd.readouterr().err.splitlines()
    assert "no answer for" in waiting
    assert "is back" in back


def test_probes_do_not_use_up_the_patience(server, monkeypatch):
    """The backoff never ends here, so only a probe can find the store back."""
    server.put({"k": b"data"})
    monkeypatch.setattr(_client, "backoff_s", lambda failures: 0.0 if failures < 5 else 3600.0)
    server.inject(Fault("error", "get", times=7))
    assert read("s3://bucket/k", config_for(server, max_attempts=6)) == b"data"


def test_an_outage_that_lasts_ends_every_request(server, monkeypatch):
    monkeypatch.setattr(_client, "backoff_s", lambda failures: 0.01)
    server.inject(Fault("error", times=None))
    store, key = connect("s3://bucket/k", config_for(server, max_requests=4))
    futures = [Future(store.get, key, 4).start() for _ in range(50)]
    for future in futures:
        with pytest.raises(tb.UnavailableError, match=r"16 attempts.*InternalError"):
            future.result()
    assert len(server.take_log()) < 50 * 3


def test_broken_objects_do_not_hold_up_the_others(server, config):
    server.put({"good": b"data"})
    server.inject(Fault("error", key="broken", times=None))
    store, _ = connect("s3://bucket", config)
    broken = [Future(store.get, f"broken{number}", 4).start() for number in range(30)]
    wait_until(lambda: broken[0].advance(0.01) and store.client._outage.is_down)
    assert run(store.get, "good", 4)[1] == b"data"
    assert not any(future.is_done for future in broken)
    for future in broken:
        future.cancel()


def test_a_loader_with_new_workers_rides_out_an_outage(tmp_path, tells_early, capfd):
    files, port, lines = {f"d/{number}": b"data" for number in range(40)}, free_port(), []
    with Server(port=port) as server:
        server.put(files)
        listed = tb.ObjectDataset.from_prefix("s3://bucket/d", config=config_for(server))
        listed.save_manifest(tmp_path / "manifest")
        # By another name for the host, so that only the workers ever reach it.
        config = config_for(server, endpoint=f"http://localhost:{port}")
        data = tb.ObjectDataset.from_manifest(
            tmp_path / "manifest", transform=lambda item: len(item.read()), config=config
        )
        assert sum(map(sum, tb.Loader(data, 4, num_workers=2))) == 160
    again = []

    def come_back():
        wait_until(lambda: heard(capfd, "waiting for", lines))
        again.append(Server(port=port, objects=files))

    (thread := threading.Thread(target=come_back)).start()
    try:
        assert sum(map(sum, tb.Loader(data, 4, num_workers=2))) == 160
    finally:
        thread.join()
        again[0].close()
    heard(capfd, "", lines)
    assert [("waiting" in line, "is back" in line) for line in lines] == [(1, 0), (0, 1)]
