"""Tar shards and JSON Lines. The peers run in their own environment."""

import io
import os
import time

from timing import time_epoch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

ENDPOINT = os.environ["AWS_ENDPOINT_URL"]


def size_of_sample(sample):
    assert len(sample["cls"].read()) == 1
    return len(sample["bin"].read())


def size_of_line(item):
    return len(item.read())


def ours(shape, block_size, workers, batch_size, size):
    import torchbucket as tb

    make = tb.ObjectDataset.from_archive if shape == "shards" else tb.ObjectDataset.from_lines
    start = time.perf_counter()
    dataset = make(
        f"s3://bucket/{shape}", transform=size_of_sample if shape == "shards" else size_of_line
    )
    index_s = time.perf_counter() - start
    loader = tb.Loader(
        dataset, batch_size, shuffle=True, block_size=block_size, num_workers=workers
    )
    result = time_epoch(loader, size)
    return result | {"index_s": index_s, "seconds": index_s + result["seconds"]}


def webdataset(shards, workers):
    import webdataset

    urls = f"{ENDPOINT}/bucket/shards/{{000..{shards - 1:03}}}.tar"
    samples = webdataset.WebDataset(urls, shardshuffle=shards).shuffle(1000)
    loader = DataLoader(samples.map(lambda sample: len(sample["bin"])), 64, num_workers=workers)
    return time_epoch(loader) | {"index_s": 0}


class Lines(IterableDataset):
    """The usual way without an index: each worker streams whole files, in order."""

    def __init__(self, files):
        self.files = files

    def __iter__(self):
        from s3torchconnector import S3Checkpoint, S3ClientConfig

        bucket = S3Checkpoint("us-east-1", ENDPOINT, S3ClientConfig(force_path_style=True))
        worker = get_worker_info()
        for number in range(worker.id, self.files, worker.num_workers):
            with bucket.reader(f"s3://bucket/lines/{number}.jsonl") as file:
                for line in io.BufferedReader(file, 1 << 20):
                    yield len(line) - 1


def streamed_lines(files, batch_size, size):
    return time_epoch(DataLoader(Lines(files), batch_size, num_workers=2), size) | {"index_s": 0}
