"""A shuffled epoch over documents or tokens. The clock starts before the dataset is made."""

import json
import os
import resource
import time

from torch.utils.data import DataLoader

BATCH, WORKERS, SIZE = 256, 2, 3000
ENDPOINT = os.environ["AWS_ENDPOINT_URL"]


def length_of_row(row):
    return len(row["text"])


def length_of_line(item):
    return len(json.load(item)["text"])


def lengths(rows):
    return [len(row["text"]) for row in rows]


def time_corpus(make_loader, count, check=lambda batch: set(batch) == {SIZE}):
    seen, first_s, start = 0, None, time.perf_counter()
    for batch in make_loader():
        first_s = first_s or time.perf_counter() - start
        assert check(batch)
        seen += len(batch)
    seconds = time.perf_counter() - start
    assert seen == count, seen
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    return {"per_s": seen / seconds, "first_s": first_s, "peak_mib": peak_mib, "seconds": seconds}


def ours(kind, count, stored, manifest=None):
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

    result = time_corpus(make, count, lambda batch: batch.shape[1] == 2048)
    return result | {"fetched": tb.counters().bytes_received / stored}


def hugging_face(kind, count):
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    import datasets

    def make():
        rows = datasets.load_dataset(
            "parquet" if kind == "parquet" else "json",
            data_files=f"s3://bucket/{kind}/*",
            storage_options={"endpoint_url": ENDPOINT},
            split="train",
            streaming=True,
        )
        return DataLoader(rows.shuffle(seed=0), BATCH, num_workers=WORKERS, collate_fn=lengths)

    return time_corpus(make, count) | {"fetched": float("nan")}


def litdata(count):
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    def make():
        options = {"storage_options": {"endpoint_url": ENDPOINT}}
        litdata.index_parquet_dataset("s3://bucket/parquet", **options)
        rows = litdata.StreamingDataset(
            "s3://bucket/parquet", item_loader=ParquetLoader(), shuffle=True, **options
        )
        return litdata.StreamingDataLoader(
            rows, batch_size=BATCH, num_workers=WORKERS, collate_fn=lengths
        )

    return time_corpus(make, count) | {"fetched": float("nan")}
