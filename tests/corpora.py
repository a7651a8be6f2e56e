"""The same numbered documents in each format for corpora."""

import bz2
import gzip
import io
import json
import lzma
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import torchbucket as tb
from archives import tarred

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
KINDS = ["parquet", "jsonl", "jsonl.gz", "jsonl.zst", "tar.gz", "bin"]


def parquet(table, **options):
    pq.write_table(pa.table(table), file := io.BytesIO(), **options)
    return file.getvalue()


def text_for(number, size):
    return np.random.default_rng(number).bytes(size // 2).hex()


def file_of(kind, numbers, size=20, group=7):
    if kind == "parquet":
        texts = [text_for(n, size) for n in numbers]
        return parquet({"n": pa.array(numbers, "int64"), "text": texts}, row_group_size=group)
    if kind == "bin":
        return np.repeat(np.array(numbers, "<u4"), 3).tobytes()
    rows = [json.dumps({"n": n, "text": text_for(n, size)}).encode() for n in numbers]
    data = b"\n".join(rows)
    if kind.startswith("tar"):
        pairs = zip(numbers, rows, strict=True)
        data = tarred(dict(m for n, row in pairs for m in [(f"{n}.json", row), (f"{n}.cls", b"1")]))
    return PACKERS.get(kind.partition(".")[2], bytes)(data)


def files_of(kind, counts, **options):
    ends = np.cumsum([0, *counts]).tolist()
    return {
        f"corpus/{at:03}.{kind}": file_of(kind, [*range(ends[at], ends[at + 1])], **options)
        for at in range(len(counts))
    }


def number_of(sample):
    if isinstance(sample, dict):
        return sample["n"] if "n" in sample else json.load(sample["json"])["n"]
    return json.load(sample)["n"] if isinstance(sample, tb.Item) else int(sample[0])


def opened(kind, uri="s3://bucket/corpus", transform=number_of, **options):
    make = {"parquet": "from_parquet", "bin": "from_tokens", "tar.gz": "from_archive"}
    options |= {"length": 3, "dtype": "uint32"} if kind == "bin" else {}
    return getattr(tb.ObjectDataset, make.get(kind, "from_lines"))(
        uri, transform=transform, **options
    )
