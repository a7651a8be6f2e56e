import gzip
import itertools
import types

import pytest

import torchbucket as tb
from support import make_tree
from torchbucket.data.loading._waiting import Stretch, advice
from torchbucket.data.loading._workers import usable_cores

WAITING = Stretch(
    total_s=30, waited_s=15, starting_s=1, store_s=2, requests=900, bytes_received=90 << 20
)


@pytest.mark.parametrize(
    ("changes", "workers", "expected"),
    [
        ({}, 2, "50% of the time. The limit is too few workers: with 8 cores, set num_workers=7"),
        ({}, 7, "The limit is decoding"),
        (
            {"store_s": 50},
            2,
            "the store, which gives 3.0 MiB in 30 requests a second. Keep the data",
        ),
        ({"store_s": 50}, 7, "The limit is decoding"),
        ({"store_s": 9, "bytes_received": 9000}, 0, "The requests are small"),
        ({"starting_s": 9}, 2, "persistent_workers=True"),
    ],
)
def test_advice(changes, workers, expected):
    assert expected in advice(WAITING._replace(**changes), workers, 8)


@pytest.mark.parametrize(("reading_s", "times"), [(1, 0), (2, 1)])
def test_a_loader_says_it_once_if_it_waits(monkeypatch, capsys, reading_s, times):
    clock, notices = [1.0], itertools.count()
    monkeypatch.setattr(
        "torchbucket.data.loading._loader.time",
        types.SimpleNamespace(perf_counter=lambda: clock[0]),
    )
    monkeypatch.setattr(
        "torchbucket.data.loading._waiting.is_first_notice", lambda _: not next(notices)
    )

    def collate(samples):
        clock[0] += reading_s

    for _ in range(2):
        for _ in tb.Loader(range(40), 1, collate_fn=collate):
            clock[0] += 5
    assert capsys.readouterr().err.count("This loop waits for data") == times


@pytest.mark.parametrize(
    ("changes", "workers", "cores", "options", "expected"),
    [
        ({}, 2, 96, {}, "set num_workers=8"),
        ({"waited_s": 30}, 1, 2, {}, "set num_workers=2"),
        ({}, 0, 1, {}, "no core is free"),
        ({}, 1, 8, {"most_workers": 2}, "set num_workers=2"),
        ({}, 4, 8, {"most_workers": 1}, "only 1 of the workers"),
        ({"store_s": 25}, 4, 8, {"most_workers": 1}, "The limit is the store"),
        ({"starting_s": 9}, 2, 8, {"are_persistent": True}, "each epoch. Make the epochs longer"),
    ],
)
def test_advice_is_one_that_helps(changes, workers, cores, options, expected):
    assert expected in advice(WAITING._replace(**changes), workers, cores, **options)


@pytest.mark.parametrize("kind", ["one at a time", "compressed", "large"])
def test_every_wait_for_the_store_is_counted(server, config, monkeypatch, kind):
    server.put({"d/a.txt.gz": gzip.compress(b"a line\n")})
    make = tb.ObjectDataset.from_lines if kind == "compressed" else tb.ObjectDataset.from_prefix
    dataset = make("s3://bucket/d", config=config)
    if kind == "large":
        monkeypatch.setattr("torchbucket.data.loading._fetch._LARGEST_WHOLE", 0)
    server.configure(latency_s=0.05)
    before = tb.counters()
    dataset[0].read()
    assert (tb.counters() - before).store_wait_s > 0.04


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": b"250000 100000\n"}, 3),
        ({"cpu.max": b"max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": b"400000\n", "cpu/cpu.cfs_period_us": b"100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": b"-1\n", "cpu/cpu.cfs_period_us": b"100000\n"}, 64),
    ],
)
def test_a_container_has_only_the_cores_of_its_quota(tmp_path, monkeypatch, files, cores):
    make_tree(tmp_path, files)
    monkeypatch.setattr("torchbucket.data.loading._workers._CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores() == cores


def test_filling_a_cache_is_no_loop_that_waits(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("torchbucket.data.loading._waiting._WATCHED_S", 0)
    monkeypatch.setattr("torchbucket.data.loading._waiting._FEWEST_BATCHES", 1)
    monkeypatch.setattr("torchbucket.data.loading._waiting.is_first_notice", lambda _: True)
    tb.CachedDataset(range(200), tmp_path, min_free_bytes=0).build(num_workers=0)
    assert "waits for data" not in capsys.readouterr().err
