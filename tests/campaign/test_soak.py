"""An hour of epochs and checkpoints, in which nothing may grow.

Meanwhile requests fail, the keys expire every minute, and the store's process is replaced every
three.
"""

import gc
import itertools
import json
import multiprocessing
import os
import re
import statistics
import time
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from random import Random

import pytest
import torch
from torch.utils.data import DataLoader

import texts
import torchbucket as tb
from archives import tarred
from campaign.troubles import children_of
from torchbucket.testing import Fault, Server
from training import run_ranks

DURATION_S, KEYS_S, KEYS_A_STORE, ROUND_S = 3600, 60, 3, 8
SAMPLES, SIZE = 300, 20_000
WEIGHTS = 9 << 20  # enough for the helper
MARGINS = {"MiB": 16, "threads": 0, "descriptors": 16}


def content_of(number):
    return Random(number).randbytes(SIZE)


def checksum_of(item):
    return zlib.crc32(item.read())


def usage(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    anonymous, shared, threads = (
        int(re.search(rf"{name}:\s+(\d+)", status)[1])
        for name in ("RssAnon", "RssShmem", "Threads")
    )
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    return {"MiB": (anonymous + shared) / 1024, "threads": threads, "descriptors": descriptors}


def soak(folder, endpoint, duration_s):
    def keys():
        return tb.Credentials(*(folder / "keys").read_text().split())

    config, ends_at = tb.StoreConfig(endpoint=endpoint, credentials=keys), time.time() + duration_s
    options = {"transform": checksum_of, "config": config}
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
    kinds = ("parquet", "jsonl.zst")
    sources = {kind: texts.opened(kind, f"s3://bucket/{kind}", config=config) for kind in kinds}
    packed = texts.loader_of(tb.pack(tb.mix(sources, epoch=400), texts.tokenize, length=64), 8)
    total = sum(zlib.crc32(content_of(n)) for n in range(SAMPLES))
    runs = tb.Checkpoints("bos://bucket/run", keep=2, config=config)
    for step in itertools.takewhile(lambda _: time.time() < ends_at, itertools.count()):
        next_at = time.time() + ROUND_S
        for loader in loaders:
            assert sum(batch.sum() for batch in loader) == len(loader.dataset) // SAMPLES * total
        assert {len(row) for batch in packed for row in batch} == {64}
        next(iter(loaders[1 + step % 4]))  # an epoch that is broken off
        runs.save(step, torch.full((WEIGHTS,), float(step)))
        assert runs.load().state[-1] == step
        (folder / "note").write_text(str(step))
        tb.copy(folder / "note", "obs://bucket/note", config=config)
        gc.collect()
        (worker,) = (child.pid for child in multiprocessing.active_children())
        (helper,) = set(children_of(os.getpid())) - {worker}
        processes = {"main": "self", "worker": worker, "helper": helper}
        print("USAGE", json.dumps({name: usage(pid) for name, pid in processes.items()}))
        time.sleep(max(0, next_at - time.time()))
    loaders[0].close()
    print("COUNTERS", tb.counters())


class Store:
    def __init__(self, keys_file):
        files = {f"{n % 4}/{n}.bin": content_of(n) for n in range(SAMPLES)}
        objects = {f"d/{name}": data for name, data in files.items()} | {"a.tar": tarred(files)}
        for kind in ("parquet", "jsonl.zst"):
            objects |= texts.corpus(kind, texts.sizes_for(200, 60), folder=kind)
        self.keys_file, self.keys = keys_file, ["KEY0", "secret", "token"]
        keys_file.write_text(" ".join(self.keys))
        self.start(0, objects)

    def start(self, port, objects):
        self.server = Server(port=port, objects=objects, log=False, latency_s=0.005)
        self.server.set_credentials(*self.keys)
        self.fail_sometimes()

    def fail_sometimes(self):
        kinds = enumerate(("throttle", "error", "reset", "cut", "lost_reply"))
        self.server.inject(*(Fault(k, probability=0.002, times=None, seed=n) for n, k in kinds))

    def expire_keys(self, number):
        old, self.keys = self.keys, [f"KEY{number}", f"secret{number}", f"token{number}"]
        self.server.set_credentials(*self.keys)
        (renewed := self.keys_file.with_suffix(".new")).write_text(" ".join(self.keys))
        renewed.replace(self.keys_file)
        self.server.set_credentials(*old, expired=True)

    def restart(self, away_s):
        """A real store keeps what it has confirmed. Ours can pass on only its whole objects."""
        while True:
            self.server.inject(Fault("reset", times=None))
            time.sleep(0.5)
            if not self.server.uploads():
                break
            self.fail_sometimes()
            time.sleep(1)
        objects = {key: self.server.get(key) for key in self.server.keys()}
        self.server.close()
        time.sleep(away_s)
        self.start(self.server.port, objects)


@pytest.mark.soak
@pytest.mark.timeout(DURATION_S + 400)
def test_nothing_grows(tmp_path):
    store, choose = Store(tmp_path / "keys"), Random(0)
    arguments = soak, tmp_path, store.server.endpoint, DURATION_S
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_ranks, 1, tmp_path, *arguments, limit_s=DURATION_S + 200)
        for number in itertools.takewhile(
            lambda _: not wait([job], KEYS_S).done, itertools.count(1)
        ):
            store.expire_keys(number)
            if number % KEYS_A_STORE == 0:
                store.restart(choose.uniform(ROUND_S, 2 * ROUND_S))
    store.server.close()
    (code,), (output,) = job.result()
    assert code == 0, output[-5000:]
    print(f"{number} expiries, {(outages := output.count(' is back after'))} outages reported")
    assert outages >= number // KEYS_A_STORE // 2
    print(re.search("COUNTERS.*", output)[0])
    rounds = list(map(json.loads, re.findall("USAGE (.*)", output)))
    fifth, grown = len(rounds) // 5, []
    assert fifth >= 10
    for process, (name, margin) in itertools.product(rounds[0], MARGINS.items()):
        parts = (rounds[n * fifth : (n + 1) * fifth] for n in range(5))
        medians = [round(statistics.median(each[process][name] for each in part)) for part in parts]
        print(f"{len(rounds)} rounds: {name} of the {process} by fifths: {medians}")
        grown += [(process, name)] * (medians[-1] > medians[1] + margin)
    assert grown == []
