"""Twenty minutes of epochs, worker restarts and faults, in which nothing may grow."""

import gc
import itertools
import json
import multiprocessing
import os
import re
import statistics
import time
from pathlib import Path
from random import Random

import pytest
import torch
from torch.utils.data import DataLoader

import torchbucket as tb
from archives import tarred
from support import config_for
from torchbucket.testing import Fault, Server
from training import run_ranks

DURATION_S = 20 * 60
SAMPLES, SIZE = 600, 20_000
WEIGHTS = 9 << 20


def size_of(item):
    return len(item.read())


def usage(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    memory, threads = (int(re.search(rf"{n}:\s+(\d+)", status)[1]) for n in ("RssAnon", "Threads"))
    return {
        "MiB": memory / 1024,
        "threads": threads,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


def soak(folder, duration_s):
    files = {f"{n % 4}/{n}.bin": Random(n).randbytes(SIZE) for n in range(SAMPLES)}
    with Server(log=False, latency_s=0.005) as server:
        server.put({f"d/{name}": data for name, data in files.items()} | {"a.tar": tarred(files)})
        kinds = ("throttle", "error", "reset", "cut", "lost_reply")
        server.inject(
            *(Fault(k, probability=0.002, times=None, seed=n) for n, k in enumerate(kinds))
        )
        config, ends_at = config_for(server, duplicate_slow_requests=True), time.time() + duration_s
        options = {"transform": size_of, "config": config}
        objects = tb.ObjectDataset.from_prefix("s3://bucket/d", **options)
        members = tb.ObjectDataset.from_archive("bos://bucket/a.tar", by_stem=False, **options)
        cached = tb.CachedDataset(objects, folder / "cache", min_free_bytes=0)
        loaders = [
            tb.Loader(objects, 32, shuffle=True, num_workers=1, persistent_workers=True),
            tb.Loader(objects + members, 32, shuffle=True, num_workers=2),
            tb.Loader(members, 32, shuffle=True, block_size=8),
            tb.Loader(cached, 32, shuffle=True, num_workers=1),
            DataLoader(tb.ObjectStream(objects, shuffle=True), 32),
        ]
        runs = tb.Checkpoints("bos://bucket/run", keep=2, config=config)
        for step in itertools.takewhile(lambda _: time.time() < ends_at, itertools.count()):
            for loader in loaders:
                assert sum(batch.sum() for batch in loader) == len(loader.dataset) * SIZE
            next(iter(loaders[1 + step % 4]))  # an epoch that is broken off
            runs.save(step, torch.full((WEIGHTS,), float(step)))
            assert runs.load().state[-1] == step
            (folder / "note").write_text(str(step))
            tb.copy(folder / "note", "obs://bucket/note", config=config)
            gc.collect()
            (worker,) = multiprocessing.active_children()
            print("USAGE", json.dumps({"main": usage("self"), "worker": usage(worker.pid)}))
        loaders[0].close()


@pytest.mark.soak
@pytest.mark.timeout(DURATION_S + 300)
def test_nothing_grows(tmp_path):
    (code,), (output,) = run_ranks(
        1, tmp_path, soak, tmp_path, DURATION_S, limit_s=DURATION_S + 200
    )
    assert code == 0, output[-5000:]
    rounds = list(map(json.loads, re.findall("USAGE (.*)", output)))
    fifth, grown = len(rounds) // 5, []
    assert fifth >= 10
    for process, (name, margin) in itertools.product(
        ("main", "worker"), {"MiB": 16, "threads": 0, "descriptors": 16}.items()
    ):
        parts = (rounds[n * fifth : (n + 1) * fifth] for n in range(5))
        medians = [round(statistics.median(each[process][name] for each in part)) for part in parts]
        print(f"{len(rounds)} rounds: {name} of the {process} by fifths: {medians}")
        grown += [(process, name)] * (medians[-1] > medians[1] + margin)
    assert grown == []
