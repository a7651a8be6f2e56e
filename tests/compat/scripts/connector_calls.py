"""Makes the same calls of a vendor's connector, or of ours under its name, and prints the results.

Usage: connector_calls.py PACKAGE OWN_FOLDER OTHER_FOLDER. It saves checkpoints in its own folder,
and loads those that are in the other.
"""

import argparse
import gc
import importlib
import inspect
import json
import os
import pickle
import sys

import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

package, own, other = sys.argv[1:]
top, distributed, lightning = (
    importlib.import_module(package + name) for name in ("", ".dcp", ".lightning")
)
endpoint = os.environ["AWS_ENDPOINT_URL"]
if package == "s3torchconnector":
    vendor, root = "S3", "s3://bucket/"
    settings = {"s3client_config": top.S3ClientConfig(force_path_style=True)}
    first, reach = "us-east-1", {"region": "us-east-1", "endpoint": endpoint, **settings}
else:
    vendor, root = "Bos", "bos://bucket/"
    settings = {"bos_client_config": top.BosClientConfig(log_path=os.path.expanduser("~/log"))}
    first, reach = endpoint, {"endpoint": endpoint, **settings}


def named(name, module=top):
    return getattr(module, vendor + name)


def described(reader):
    return [reader.bucket, reader.key, reader.read().decode()]


def prefix(kind, start, **options):
    return named(kind).from_prefix(root + start, transform=described, **reach, **options)


def objects(kind, keys, **options):
    return named(kind).from_objects(
        [root + k for k in keys], transform=described, **reach, **options
    )


def tolerant(reader):
    try:
        return reader.read().decode()
    except named("Exception"):
        return ""


def in_workers(dataset):
    return sorted(sample[1] for sample in DataLoader(dataset, None, num_workers=2))


def seeking(reader):
    buffer = bytearray(4)
    return [
        *(reader.readable(), reader.seekable(), reader.writable(), reader.tell()),
        *(reader.read(2).decode(), reader.seek(3, 1), reader.readinto(buffer), buffer.decode()),
        *(reader.seek(-2, 2), reader.read(99).decode(), reader.read().decode(), reader.tell()),
        *(reader.seek(99), reader.seek(0), reader.read(0).decode(), reader.read(None).decode()),
    ]


def writing():
    with checkpoint.writer(f"{root}{own}/bytes") as writer:
        found = [writer.write(b"ab"), writer.write(memoryview(b"cde")), writer.flush()]
        found += [writer.tell(), writer.writable(), writer.readable()]
    return [*found, writer.close(), content("bytes")]


def content(name):
    with checkpoint.reader(f"{root}{own}/{name}") as reader:
        return reader.read().decode()


def failed_writing():
    with checkpoint.writer(f"{root}{own}/kept") as writer:
        writer.write(b"good")
    try:
        with checkpoint.writer(f"{root}{own}/kept") as writer:
            writer.write(b"half")
            raise KeyError
    except KeyError:
        del writer
    gc.collect()
    return content("kept")


def forgotten_writer():
    checkpoint.writer(f"{root}{own}/forgotten").write(b"never closed")
    gc.collect()
    return content("forgotten")


def signatures():
    members = [named(n) for n in ("ClientConfig", "Checkpoint")]
    members += [named("StorageWriter", distributed), named("StorageReader", distributed)]
    members += [distributed.HexPrefixStrategy, distributed.BinaryPrefixStrategy]
    members += [named("LightningCheckpoint", lightning)]
    for kind in ("MapDataset", "IterableDataset"):
        members += [named(kind).from_prefix, named(kind).from_objects]
    listed = [inspect.signature(member).parameters.values() for member in members]
    return [[f"{p.name} {p.kind}" for p in each if p.name != "prefect_limit_mb"] for each in listed]


def prefixes():
    strategies = [
        distributed.DefaultPrefixStrategy(),
        distributed.BinaryPrefixStrategy(),
        distributed.BinaryPrefixStrategy(epoch_num=3, min_prefix_length=2, prefix_count=6),
        distributed.HexPrefixStrategy(epoch_num=0, min_prefix_length=3, prefix_count=40),
        distributed.HexPrefixStrategy(min_prefix_length=1, prefix_count=17),
        distributed.HexPrefixStrategy(min_prefix_length=1, prefix_count=16),
    ]
    return [[strategy(rank) for rank in (0, 1, 5, 11, 16, 39, 41)] for strategy in strategies]


def state():
    return {"weight": torch.arange(6.0).reshape(2, 3), "step": 7}


def save_all():
    with checkpoint.writer(f"{root}{own}/plain.pt") as writer:
        torch.save(state(), writer)
    plugin.save_checkpoint(state() | {"flags": argparse.Namespace(a=1)}, f"{root}{own}/fit.ckpt")
    for name, strategy in {"dcp": None, "spread": distributed.HexPrefixStrategy(2)}.items():
        for _ in range(2):  # the second replaces the first
            writer = named("StorageWriter", distributed)(
                first, f"{root}{own}/{name}", prefix_strategy=strategy, thread_count=2, **settings
            )
            dcp.save(state(), storage_writer=writer)


def load_all(folder):
    with checkpoint.reader(f"{root}{folder}/plain.pt") as reader:
        found = [
            torch.load(reader),
            plugin.load_checkpoint(f"{root}{folder}/fit.ckpt", weights_only=False),
        ]
    for name in ("dcp", "spread"):
        reader = named("StorageReader", distributed)(first, f"{root}{folder}/{name}", **settings)
        found.append({"weight": torch.zeros(2, 3), "step": 0})
        dcp.load(found[-1], storage_reader=reader)
    return [[each["weight"].tolist(), each["step"]] for each in found]


def removing():
    plugin.save_checkpoint(state(), path := f"{root}{own}/removed.ckpt")
    plugin.remove_checkpoint(path)
    return plugin.load_checkpoint(path)


checkpoint = named("Checkpoint")(**reach)
plugin = named("LightningCheckpoint", lightning)(**reach)
flat, hints = [f"flat/{n}.txt" for n in range(5)], named("ReaderConstructor")
CALLS = {
    "version": lambda: top.__version__,
    "signatures": signatures,
    "map": lambda: list(prefix("MapDataset", "flat/")),
    "string prefix": lambda: list(prefix("MapDataset", "fla")),
    "part of a name": lambda: list(prefix("MapDataset", "flat/1")),
    "subfolders": lambda: list(prefix("MapDataset", "tree/")),
    "markers": lambda: list(prefix("MapDataset", "marked/")),
    "empty prefix": lambda: len(prefix("MapDataset", "nothing/")),
    "indices": lambda: [prefix("MapDataset", "flat/")[n] for n in (-1, 0)],
    "past the end": lambda: prefix("MapDataset", "flat/")[99],
    "objects": lambda: list(objects("MapDataset", [*flat[::-1], flat[0]])),
    "one object": lambda: described(named("MapDataset").from_objects(root + flat[0], **reach)[0]),
    "missing object": lambda: list(objects("MapDataset", ["absent"])),
    "caught by the transform": lambda: [
        list(
            named(kind).from_objects([root + "absent", root + flat[1]], transform=tolerant, **reach)
        )
        for kind in ("MapDataset", "IterableDataset")
    ],
    "endpoint": lambda: prefix("MapDataset", "flat/").endpoint == endpoint,
    "pickled": lambda: list(pickle.loads(pickle.dumps(objects("MapDataset", flat)))),
    "map in workers": lambda: in_workers(prefix("MapDataset", "flat/")),
    "stream": lambda: list(prefix("IterableDataset", "flat/")),
    "stream in workers": lambda: in_workers(prefix("IterableDataset", "flat/")),
    "sharded prefix": lambda: in_workers(prefix("IterableDataset", "flat/", enable_sharding=True)),
    "sharded objects": lambda: in_workers(objects("IterableDataset", flat, enable_sharding=True)),
    "hints": lambda: [
        objects("MapDataset", flat, reader_constructor=hint)[0]
        for hint in (hints.sequential(), hints.range_based(buffer_size=4), hints.default())
    ],
    "wrong scheme": lambda: len(named("MapDataset").from_prefix("gs://bucket/a", **reach)),
    "no bucket": lambda: checkpoint.reader(root.removesuffix("bucket/")),
    "seeking": lambda: seeking(checkpoint.reader(root + "digits")),
    "reader's type": lambda: isinstance(checkpoint.reader(root + "digits"), named("Reader")),
    "opening what is missing": lambda: checkpoint.reader(root + "absent").key,
    "reading what is missing": lambda: checkpoint.reader(root + "absent").read(),
    "writing": writing,
    "failed writing": failed_writing,
    "forgotten writer": forgotten_writer,
    "prefixes": prefixes,
    "saving": save_all,
    "own checkpoints": lambda: load_all(own),
    "the other's checkpoints": lambda: load_all(other),
    "objects in a checkpoint": lambda: plugin.load_checkpoint(f"{root}{own}/fit.ckpt")["step"],
    "removing": removing,
}

results = {}
for title, call in CALLS.items():
    try:
        results[title] = call()
    except BaseException as error:
        print(f"{title}: {error!r}", file=sys.stderr)
        kinds = [named("Exception"), IndexError, ValueError]
        kind = next((k for k in kinds if isinstance(error, k)), type(error))
        results[title] = "raises " + ("the store's" if kind is kinds[0] else kind.__name__)
print("RESULTS", json.dumps(results, default=repr))
