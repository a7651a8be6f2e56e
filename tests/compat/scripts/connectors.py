"""Uses both vendors' connectors and LMDataset, under torchrun and with spawned workers."""

import os

import bostorchconnector
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from LMDataset import LMDataset
from s3torchconnector import S3Checkpoint, S3IterableDataset
from s3torchconnector.dcp import HexPrefixStrategy, S3StorageReader, S3StorageWriter
from s3torchconnector.s3reader import S3Reader
from torch.utils.data import DataLoader


def number(reader: S3Reader):
    return int(reader.read())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, region = dist.get_rank(), "us-east-1"
    stream = S3IterableDataset.from_prefix(
        "s3://bucket/d/", region=region, transform=number, enable_sharding=True
    )
    loader = DataLoader(
        stream, None, num_workers=1 - rank, multiprocessing_context=["spawn", None][rank]
    )
    photos = bostorchconnector.BosMapDataset.from_prefix(
        "bos://bucket/d/", endpoint=os.environ["BOS_ENDPOINT"], transform=number
    )
    cached = LMDataset(photos, "cache", "train", transform=str, desc=None)
    with S3Checkpoint(region).writer(f"s3://bucket/out/{rank}.pt") as writer:
        torch.save({"streamed": list(loader), "cached": list(cached)}, writer)

    state, uri = {f"of{rank}": torch.tensor([rank + 1.0])}, "s3://bucket/out/sharded"
    dcp.save(
        state, storage_writer=S3StorageWriter(region, uri, prefix_strategy=HexPrefixStrategy())
    )
    state = {"of0": torch.zeros(1), "of1": torch.zeros(1)}
    dcp.load(state, storage_reader=S3StorageReader(region, uri))
    assert [value.item() for value in state.values()] == [1, 2]
    dist.destroy_process_group()
