"""A shuffled epoch over documents or tokens. The clock starts before the dataset is made."""

import json
import multiprocessing
import os
import re
import time
from pathlib import Path

from torch.utils.data import DataLoader

BATCH, WORKERS, SIZE = 256, 2, 3000
ENDPOINT = os.environ["AWS_ENDPOINT_URL"]


def length_of_row(row):
    return len(row["text"])


def length_of_line(item):
    return len(json.load(item)["text"])


def lengths(rows):
    return [len(row["text"]) for row in rows]


def own_mib(worker):
    """Its PSS, which has only its share of the pages that it has in common with others."""
    try:
        return (
            int(re.search(r"Pss: +(\d+)", Path(f"/proc/{worker.pid}/smaps_rollup").read_text())[1])
            / 1024
        )
    except (OSError, TypeError):  # it has just ended
        return 0


def time_corpus(make_loader, count, longest_s=1000, check=lambda batch: set(batch) == {SIZE}):
    seen, first_s, peak_mib, start = 0, None, 0, time.perf_counter()
    for number, batch in enumerate(make_loader()):
        first_s = first_s or time.perf_counter() - start
        if number % 200 == 50:
            peak_mib = max([peak_mib, *map(own_mib, multiprocessing.active_children())])
        assert check(batch)
        seen += len(batch)
        if (seconds := time.perf_counter() - start) > longest_s:
            break
    else:
        assert seen == count, seen
    return {"per_s": seen / seconds, "first_s": first_s, "peak_mib": peak_mib, "seconds": seconds}


def ours(kind, count, stored):
    import pyarrow.parquet  # noqa: F401 - as the peers' imports, before the clock

    import torchbucket as tb

    def make():
        if kind == "parquet":
            data = tb.ObjectDataset.from_parquet(f"s3://bucket/{kind}", transform=length_of_row)
        else:
            data = tb.ObjectDataset.from_lines(f"s3://bucket/{kind}", transform=length_of_line)
        return tb.Loader(data, BATCH, shuffle=True, num_workers=WORKERS, collate_fn=list)

    return time_corpus(make, count) | {"fetched": tb.counters().bytes_received / stored}


def tokens(count, stored):
    import torchbucket as tb

    def make():
        data = tb.ObjectDataset.from_tokens("s3://bucket/tokens", length=2048, dtype="uint16")
        return tb.Loader(data, 64, shuffle=True, num_workers=WORKERS)

    result = time_corpus(make, count, check=lambda batch: batch.shape[1] == 2048)
    return result | {"fetched": tb.counters().bytes_received / stored}


def hugging_face(kind, count):
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    import datasets

    def make():
        # Over HTTP, as from the Hub. It cannot open compressed files through s3fs.
        files = [f"{ENDPOINT}/bucket/{kind}/{number:03}.{kind}" for number in range(16)]
        reader = "parquet" if kind == "parquet" else "json"
        rows = datasets.load_dataset(reader, data_files=files, split="train", streaming=True)
        return DataLoader(rows.shuffle(seed=0), BATCH, num_workers=WORKERS, collate_fn=lengths)

    return time_corpus(make, count) | {"fetched": float("nan")}


def allow_http(_=None):
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no public setting for this


def litdata(count):
    """In a folder of its own, since it leaves an index there."""
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    # It refuses to fork, so its workers' imports are done before the clock starts, as others' are.
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(["litdata"])
    (first := context.Process(target=int)).start()
    first.join()

    def make():
        uri, options = "s3://bucket/litdata", {"storage_options": {"endpoint_url": ENDPOINT}}
        litdata.index_parquet_dataset(uri, **options)
        rows = litdata.StreamingDataset(uri, item_loader=ParquetLoader(), shuffle=True, **options)
        workers = {"num_workers": WORKERS, "multiprocessing_context": "forkserver"}
        return litdata.StreamingDataLoader(
            rows, batch_size=BATCH, collate_fn=lengths, worker_init_fn=allow_http, **workers
        )

    return time_corpus(make, count) | {"fetched": float("nan")}


def zephon(count):
    os.environ["S3_ENDPOINT_URL"] = ENDPOINT
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    def make():
        data = Dataset.from_path("train", "s3://bucket/parquet/")
        # Its default shuffles only the files. It is slower with their rows shuffled too.
        source = StaticMixtureWorkSource([data], {"train": 1.0}, chunk_size=1000)
        rows = Pipeline(source).options(io_options={"cache": {"enabled": True}})
        for batch in rows.batch(microbatch_size=BATCH, drop_last=False):
            yield lengths(record.payload for record in batch.records)

    return time_corpus(make, count, longest_s=15) | {"fetched": float("nan")}
