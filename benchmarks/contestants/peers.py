"""The peers, with default settings. This runs in their own environment."""

import importlib
import os

from timing import read_all, time_epoch, time_listing
from torch.utils.data import DataLoader

ENDPOINT = os.environ["AWS_ENDPOINT_URL"]


def _dataset(name, kind, **options):
    module = importlib.import_module(name)
    if name == "bostorchconnector":
        config = module.BosClientConfig(log_path=os.path.expanduser("~/sdk.log"))
        return getattr(module, f"Bos{kind}Dataset").from_prefix(
            "bos://bucket/data/", endpoint=ENDPOINT, bos_client_config=config, **options
        )
    config = module.S3ClientConfig(force_path_style=True)
    return getattr(module, f"S3{kind}Dataset").from_prefix(
        "s3://bucket/data/",
        region="us-east-1",
        endpoint=ENDPOINT,
        s3client_config=config,
        **options,
    )


def connector(name, shuffle):
    if shuffle:
        dataset = _dataset(name, "Map", transform=read_all)
        len(dataset)  # it lists lazily, and listing is not what is timed here
    else:
        dataset = _dataset(name, "Iterable", transform=read_all, enable_sharding=True)
    return time_epoch(DataLoader(dataset, batch_size=64, shuffle=shuffle, num_workers=2))


def listing(name):
    importlib.import_module(name)
    return time_listing(lambda: _dataset(name, "Map"))


def litdata(workers):
    from litdata import StreamingRawDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no public setting for this
    dataset = StreamingRawDataset("s3://bucket/data/", transform=len)
    assert len(dataset) == 30_000
    return time_epoch(DataLoader(dataset, batch_size=64, shuffle=True, num_workers=workers))
