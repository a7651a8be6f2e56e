"""A manifest of millions of keys. The listing is made up; the objects that are read are real."""

import hashlib
import multiprocessing
import re
import time
from pathlib import Path

import numpy as np
from timing import read_all

import torchbucket as tb
from torchbucket import storage
from torchbucket.data.manifest._indexing import _Builder
from torchbucket.data.order._plans import FullShuffle
from torchbucket.storage._selection import Selection

CONTENT = b"content"


def key_of(row):
    return f"n{row // 10_000:08}/{row:026}.jpg"


def build(count, results):
    builder, seconds = _Builder("s3://bucket/", "", Selection()), 0.0
    sizes, etags = [len(CONTENT)] * 1000, [hashlib.md5(CONTENT).hexdigest()] * 1000
    for first in range(0, count, 1000):
        page = storage.Page(list(map(key_of, range(first, first + 1000))), sizes, etags)
        start = time.perf_counter()
        builder.add(page)
        seconds += time.perf_counter() - start
    start = time.perf_counter()
    dataset = tb.ObjectDataset(builder.finish())
    results.put(seconds + time.perf_counter() - start)
    dataset.save_manifest(f"{count}.manifest")


def summed_pss(count):
    """Open the manifest, resume at 90% with two workers, and measure with the workers alive."""
    start = time.perf_counter()
    dataset = tb.ObjectDataset.from_manifest(f"{count}.manifest", transform=read_all)
    open_s = time.perf_counter() - start

    position = count * 9 // 10
    store, _ = storage.connect("s3://bucket")
    rows = FullShuffle(count).at(np.arange(position, min(count, position + 6000)))
    list(storage.run_all(storage.Future(store.put, key_of(row), CONTENT) for row in rows))
    loader = tb.Loader(dataset, batch_size=64, shuffle=True, num_workers=2)
    start = time.perf_counter()
    loader.load_state_dict(loader.state_dict() | {"position": position})
    batches = iter(loader)
    assert next(batches).tolist() == [len(CONTENT)] * 64
    resume_s = time.perf_counter() - start
    for _ in range(40):
        next(batches)
    processes = ["self", *(child.pid for child in multiprocessing.active_children())]
    rollups = (Path(f"/proc/{process}/smaps_rollup").read_text() for process in processes)
    return open_s, resume_s, sum(int(re.search(r"Pss:\s+(\d+)", r)[1]) * 1024 for r in rollups)


def in_child(function, *arguments):
    results = multiprocessing.SimpleQueue()
    process = multiprocessing.Process(target=function, args=(*arguments, results))
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def measure(count):
    small = 40_000  # what the same job takes with next to no keys is subtracted
    in_child(build, small)
    seconds = in_child(build, count)
    _, _, baseline = in_child(lambda results: results.put(summed_pss(small)))
    open_s, resume_s, pss = in_child(lambda results: results.put(summed_pss(count)))
    bytes_a_key = (pss - baseline) / (count - small)
    return {"seconds": seconds, "open_s": open_s, "resume_s": resume_s, "bytes_a_key": bytes_a_key}
