"""The benchmark suites. Start them with benchmarks/run."""

import argparse
import contextlib
import hashlib
import io
import json
import os
import random
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import trustme
from harness import OTHER_VERSION, STANDARD_PROFILE, ContestantError, Table, compare
from PIL import Image
from zlib_ng import gzip_ng

import torchbucket as tb
from torchbucket.testing import Fault, Server

OBJECTS, OBJECT_SIZE = 30_000, 110_000
RATE = {"per_s": ("Objects/s", "{:,.0f}")}
SAMPLES = {"per_s": ("Samples/s", "{:,.0f}"), "index_s": ("Index, s", "{:.1f}")}
CORPUS = {
    "per_s": ("Samples/s", "{:,.0f}"),
    "first_s": ("First batch, s", "{:.2f}"),
    "fetched": ("Fetched over stored", "{:.2f}"),
    "peak_mib": ("A worker's peak, MiB", "{:.0f}"),
}
SECONDS = {"seconds": ("Seconds", "{:.2f}")}


def server_with_objects(**options):
    server = Server(**STANDARD_PROFILE, **options)
    # 2,000 different contents, so that the server cannot send one from its processor's cache.
    contents = [os.urandom(OBJECT_SIZE) for _ in range(2000)]
    server.put({f"data/{number:06}.bin": contents[number % 2000] for number in range(OBJECTS)})
    return server


def reading(options):
    """torch's DataLoader with 2 workers, against the vendors' connectors."""
    with server_with_objects() as server:
        for title, shuffle in [("Shuffled map", True), ("Stream", False)]:
            table, vendors = Table(server), ["s3torchconnector", "bostorchconnector"]
            for scheme in ("s3", "bos"):
                name = f"torchbucket {scheme}://"
                table.add(
                    name, "ours.stock_loader", scheme=scheme, shuffle=shuffle, against=vendors
                )
            for vendor in vendors:
                table.add(vendor, "peers.connector", name=vendor, shuffle=shuffle)
            compare(title, table, options.rounds, RATE)


def unchanged(options):
    """A script for s3torchconnector, by itself and under `torchbucket run`."""
    with server_with_objects() as server:
        for title, shuffle in [("Shuffled map", True), ("Stream", False)]:
            table, script = Table(server), {"name": "s3torchconnector", "shuffle": shuffle}
            table.add("Under run", "peers.connector", under_run=True, against=["Itself"], **script)
            table.add("Itself", "peers.connector", **script)
            compare(title, table, options.rounds, RATE)


def loader(options):
    """tb.Loader, shuffled, against a bare pycurl loop and litData."""
    with tempfile.TemporaryDirectory() as folder:
        authority, ca_file, chain = trustme.CA(), f"{folder}/ca.pem", f"{folder}/server.pem"
        authority.cert_pem.write_to_path(ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain)
        with server_with_objects() as server, server_with_objects(certificate=chain) as secure:
            table = Table(server)
            for suffix, where in [("", {}), (", TLS", {"server": secure, "ca_file": ca_file})]:
                bare = f"bare pycurl{suffix}"
                table.add(bare, "bare.loop", count=OBJECTS, size=OBJECT_SIZE, **where)
                for workers in (2, 0):
                    setting = f"{workers} workers{suffix}"
                    rivals = [bare, f"litData, {setting}"]
                    table.add(
                        f"Loader, {setting}",
                        "ours.loader",
                        workers=workers,
                        against=rivals,
                        **where,
                    )
                    table.add(rivals[1], "peers.litdata", workers=workers, **where)
            late = (Fault("late", "get", times=None, probability=0.01, delay_s=1.0),)
            plain = ["Loader, 2 workers"]
            table.add("Subset(ConcatDataset)", "ours.loader", workers=2, nested=True, against=plain)
            for workers in (2, 0):
                plain = [f"Loader, {workers} workers"]
                title = f"1% late, {workers} workers"
                table.add(title, "ours.loader", workers=workers, faults=late, against=plain)
            compare("Shuffled", table, options.rounds, RATE)


def stores(options):
    """tb.Loader, shuffled, on each kind of bucket against s3://."""
    with server_with_objects() as server:
        table = Table(server)
        for scheme in ("s3", "oss", "cos", "gs", "az"):
            rivals = ["s3://"] * (scheme != "s3")
            table.add(f"{scheme}://", "ours.loader", workers=2, scheme=scheme, against=rivals)
        compare("Shuffled", table, options.rounds, RATE)


def wrappers(options):
    """A user's wrapper without `prefetch`, and torch's ConcatDataset, against serial reads."""
    with server_with_objects() as server:
        table, serial = Table(server), "One at a time"
        for title, shape, is_stock in [
            ("Wrapper, Loader", "wrapper", False),
            ("Wrapper, DataLoader", "wrapper", True),
            ("ConcatDataset, DataLoader", "concatenated", True),
        ]:
            table.add(title, "ours.wrapped", shape=shape, is_stock=is_stock, against=[serial])
        table.add(serial, "ours.wrapped", shape="hidden", is_stock=True)
        compare("Wrappers", table, options.rounds, RATE)


def shards(options):
    """Tar shards of 110 KB samples, shuffled, against webdataset."""
    contents, count, each = [os.urandom(OBJECT_SIZE) for _ in range(2000)], 32, 1000
    with Server(**STANDARD_PROFILE, public=True) as server:
        for shard in range(count):
            with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
                for n in range(shard * each, (shard + 1) * each):
                    for name, data in {f"{n}.bin": contents[n % 2000], f"{n}.cls": b"7"}.items():
                        (member := tarfile.TarInfo(name)).size = len(data)
                        archive.addfile(member, io.BytesIO(data))
            server.put({f"shards/{shard:03}.tar": file.getvalue()})
        table = Table(server)
        peers = {f"webdataset, {workers} workers": workers for workers in (2, 8)}
        for block_size in (16, 1):
            settings = {"block_size": block_size, "workers": 2, "batch_size": 64}
            title = f"Loader, 2 workers, blocks of {block_size}"
            table.add(
                title, "shapes.ours", shape="shards", size=OBJECT_SIZE, against=peers, **settings
            )
        for title, workers in peers.items():
            table.add(title, "shapes.webdataset", shards=count, workers=workers, is_peer=True)
        compare("Tar shards", table, options.rounds, SAMPLES)


def lines(options):
    """Lines of 1 KB, shuffled, against streaming the files in order through s3torchconnector."""
    files, each, size = 4, 300_000, 1000
    with Server(**STANDARD_PROFILE) as server:
        for number in range(files):
            text = (b'{"text": "%s"}\n' % os.urandom(494).hex().encode() for _ in range(each))
            server.put({f"lines/{number}.jsonl": b"".join(text)})
        table, shared = Table(server), {"batch_size": 256, "size": size}
        baseline = "s3torchconnector, in order"
        for block_size, workers in [(None, 2), (None, 0), (64, 2), (64, 0), (1, 2)]:
            settings = {"block_size": block_size, "workers": workers, **shared}
            order = f"blocks of {block_size}" if block_size else "window shuffle"
            title = f"Loader, {workers} workers, {order}"
            table.add(title, "shapes.ours", shape="lines", against=[baseline], **settings)
        table.add(baseline, "shapes.streamed_lines", files=files, is_peer=True, **shared)
        compare("Lines", table, options.rounds, SAMPLES)


def documents(count, seed):
    """3,000 characters each, of made-up words with Zipf's frequencies, to compress like text."""
    choose = np.random.default_rng(0)
    words = [
        "".join(choose.choice([*"etaoinshrdlucmfwypvbg"], n)) for n in choose.integers(2, 9, 30_000)
    ]
    words, choose = np.array(words, object), np.random.default_rng(seed)
    numbers = (30_000 ** choose.random((count, 760))).astype(int) - 1
    return [" ".join(words[row])[:3000].ljust(3000) for row in numbers]


def corpus_file(kind, texts):
    if kind == "parquet":
        table, file = pa.table({"id": range(len(texts)), "text": texts}), io.BytesIO()
        pq.write_table(table, file, row_group_size=1000)
        return file.getvalue()
    data = "".join(json.dumps({"id": n, "text": t}) + "\n" for n, t in enumerate(texts)).encode()
    return gzip_ng.compress(data, 6) if kind.endswith("gz") else pa.compress(data, "zstd", True)


def corpora(options):
    """Parquet and compressed lines, shuffled, against Hugging Face datasets, litData and Zephon."""
    files, each = 16, 22_000
    texts = [documents(each, seed) for seed in range(2)]
    for kind in options.kinds:
        contents = [corpus_file(kind, some) for some in texts]
        with Server(**STANDARD_PROFILE, public=True) as server:
            server.put({f"{kind}/{n:03}.{kind}": contents[n % 2] for n in range(files)})
            table, size = Table(server), {"count": files * each}
            peers = ["datasets", "litData", "Zephon"][: 3 if kind == "parquet" else 1]
            stored = sum(map(len, contents)) * files // 2
            table.add("Loader", "corpora.ours", kind=kind, stored=stored, against=peers, **size)
            table.add("datasets", "corpora.hugging_face", kind=kind, is_peer=True, **size)
            if kind == "parquet":
                server.put({f"litdata/{n:03}.{kind}": contents[n % 2] for n in range(files)})
                table.add("litData", "corpora.litdata", is_peer=True, **size)
                table.add("Zephon", "corpora.zephon", is_peer=True, **size)
            compare(f"{kind}, {stored / 1e6:.0f} MB", table, options.rounds, CORPUS)
            server.put({f"{kind}/{n:03}.{kind}": contents[n % 2] for n in range(10 * files)})
            table, size = Table(server), {"count": 10 * files * each, "stored": 10 * stored}
            table.add("Loader", "corpora.ours", kind=kind, **size)
            compare("Ten times the corpus", table, 1, CORPUS)


@contextlib.contextmanager
def gpt2_tokenizer():
    """A folder with it. This is the one download."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        (tokenizer := AutoTokenizer.from_pretrained("openai-community/gpt2")).save_pretrained(
            folder
        )
        yield folder, tokenizer


def packing(options):
    """Mixing, tokenizing and packing, against the bare tokenizer, datasets and Zephon."""
    cuts = np.random.default_rng(0).lognormal(7.2, 0.9, 6000).astype(int) + 1
    text = " ".join(documents(6000, 0))
    texts = [text[start : start + cut] for start, cut in zip(cuts.cumsum(), cuts, strict=True)]
    with Server(**STANDARD_PROFILE, public=True) as server, gpt2_tokenizer() as (folder, _):
        for kind in ("parquet", "jsonl.zst"):
            data = corpus_file(kind, texts)
            server.put({f"{kind}/{number:03}.{kind}": data for number in range(16)})
        Path(folder, "texts.json").write_text(json.dumps(texts * 5))
        table, common = Table(server), {"tokenizer": folder, "steps": 1500}
        others = ["Tokenizer, 2 processes", "Tokenizer, 2 threads", "datasets", "Zephon"]
        for unit in ("documents", "tokens"):
            table.add(
                f"Loader, by {unit}", "packing.ours", weights_count=unit, against=others, **common
            )
        for title in others[:2]:
            bare = {"texts": f"{folder}/texts.json", "in_processes": "processes" in title}
            table.add(title, "packing.bare", tokenizer=folder, **bare)
        table.add("datasets", "packing.hugging_face", is_peer=True, **common)
        table.add("Zephon", "packing.zephon", is_peer=True, **common)
        columns = {
            "per_s": ("Tokens/s", "{:,.0f}"),
            "first_s": CORPUS["first_s"],
            "resume_s": ("First batch after a resume at 90%, s", "{:.2f}"),
        }
        compare("Packing", table, options.rounds, columns)


def scale(options):
    """One of up to 1,024 ranks, on 15 trillion tokens in 30,000 files. It takes 6 GB of memory."""
    texts, files = documents(20_000, 0), 30_000
    with Server(**STANDARD_PROFILE) as server, gpt2_tokenizer() as (folder, tokenizer):
        tokens = 20 * sum(
            len(ids) + 1 for ids in tokenizer(texts[:1000], verbose=False)["input_ids"]
        )
        copies, table = round(15e12 / files / tokens), Table(server)
        for kind in ("jsonl.zst", "parquet"):
            data = (
                corpus_file(kind, texts * copies)
                if kind == "parquet"
                else corpus_file(kind, texts) * copies
            )
            server.put({f"corpus.{kind}": data})
            size = {"files": files, "bytes_a_token": len(data) / copies / tokens}
            if kind == "parquet":
                (index := Table(server)).add("Index", "scale.write_index", files=files)
                index["Index"][0].run()
            for ranks in (8, 128, 1024):
                table.add(
                    f"{kind}, {ranks:,} ranks",
                    "scale.one_rank",
                    kind=kind,
                    tokenizer=folder,
                    ranks=ranks,
                    **size,
                )
        columns = {
            "first_s": CORPUS["first_s"],
            "memory_mib": ("With its workers, MiB", "{:,.0f}"),
            "shared_mib": ("Of that shared by a machine's ranks, MiB", "{:,.0f}"),
            "fetched": ("Fetched over used", "{:.2f}"),
            "per_s": ("Tokens/s", "{:,.0f}"),
        }
        compare("One rank", table, min(options.rounds, 1), columns)


def tokens(options):
    """Samples of 2,048 tokens from 1 GiB of files, in a full shuffle."""
    with Server(**STANDARD_PROFILE) as server:
        server.put({f"tokens/{n}.bin": os.urandom(128 << 20) for n in range(8)})
        table = Table(server)
        table.add("Loader", "corpora.tokens", count=1 << 18, stored=1 << 30)
        compare("Tokens", table, options.rounds, CORPUS)


def in_12_megapixels(photo):
    image = Image.open(io.BytesIO(photo))
    factor = (12e6 / image.width / image.height) ** 0.5
    image = image.resize([round(side * factor) for side in image.size], Image.Resampling.BICUBIC)
    image.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


@contextlib.contextmanager
def photographs(options, count, enlarged=False):
    """A server and a local folder, each with the photographs repeated under `count` names."""
    photos = [path.read_bytes() for path in sorted(options.images.glob("*/*.jpg"))]
    photos = list(map(in_12_megapixels, photos)) if enlarged else photos
    objects = {f"data/{n % 5}/{n:05}.jpg": photos[n % len(photos)] for n in range(count)}
    with Server(**STANDARD_PROFILE) as server, tempfile.TemporaryDirectory() as folder:
        server.put(objects)
        for key, data in objects.items():
            Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, key).write_bytes(data)
        os.sync()
        yield server, folder


def decoding(options):
    """A random crop and a flip from a bucket, against torchvision and litData. Needs --images."""
    for title, count, batch_size in [("As they are", 30_000, 64), ("In 12 megapixels", 2400, 16)]:
        with photographs(options, count, enlarged=batch_size == 16) as (server, folder):
            table, local = Table(server), {"folder": f"{folder}/data", "batch_size": batch_size}
            rivals = {
                "against": ["ImageFolder", "decode_jpeg", "litData"],
                "batch_size": batch_size,
            }
            table.add("ImageDecoder", "decoding.ours", **rivals)
            table.add("ImageDecoder, portable", "decoding.ours", is_native=False, **rivals)
            table.add("ImageFolder", "decoding.image_folder", **local)
            table.add("decode_jpeg", "decoding.image_folder", by_torchvision=True, **local)
            table.add("litData", "decoding.litdata", is_peer=True, batch_size=batch_size)
            table.add(
                "libjpeg-turbo's entropy decoding", "decoding.entropy", folder=local["folder"]
            )
            compare(title, table, options.rounds, RATE)


def listing(options):
    """300,000 keys in one folder, against the vendors' connectors."""
    choose = random.Random(0)
    shapes = {
        "sequential": lambda n: f"img_{n:08}",
        "hashed": lambda n: hashlib.md5(str(n).encode()).hexdigest(),
        "Chinese": lambda n: "".join(chr(choose.randint(0x4E00, 0x9FA5)) for _ in range(6)),
    }
    for shape, name in shapes.items():
        with Server(**STANDARD_PROFILE) as server:
            server.put(dict.fromkeys((f"data/{name(n)}.jpg" for n in range(300_000)), b"content"))
            assert len(server.keys()) == 300_000
            table, vendors = Table(server), ["s3torchconnector", "bostorchconnector"]
            for scheme in ("s3", "bos"):
                table.add(
                    f"torchbucket {scheme}://", "ours.listing", scheme=scheme, against=vendors
                )
            for vendor in vendors:
                table.add(vendor, "peers.listing", name=vendor)
            compare(f"Listing, {shape}", table, options.rounds, SECONDS)


def manifest(options):
    """Building, opening, sharing and resuming a manifest of millions of 40-byte keys."""
    with Server(**STANDARD_PROFILE) as server:
        table = Table(server)
        for count in (1_000_000, 10_000_000):
            table.add(f"{count:,} keys", "manifests.measure", count=count)
        columns = {
            "seconds": ("Build, s", "{:.1f}"),
            "open_s": ("Open, s", "{:.2f}"),
            "resume_s": ("First batch at 90%, s", "{:.2f}"),
            "bytes_a_key": ("Summed PSS, bytes a key", "{:.0f}"),
        }
        compare("Manifest", table, options.rounds, columns)


def cache(options):
    """Reading from the cache, against ImageFolder and pickles in LMDB. Needs --images."""
    with photographs(options, 5000) as (server, folder):
        table = Table(server)

        def add(title, kind, against=(), **more):
            table.add(title, "caching.reads", against=against, kind=kind, folder=folder, **more)

        add("Cache, tensors", "tensor", ["ImageFolder", "Pickles as arrays"])
        add("Cache, PIL images", "image", ["Pickles"])
        add("Cache, tensors, cold page cache", "tensor", ["ImageFolder"], cold=True)
        add("ImageFolder", "folder")
        add("Pickles as arrays", "pickle-array")
        add("Pickles", "pickle")
        compare("One core", table, options.rounds, RATE | {"disk_mib": ("Disk, MiB", "{:,.0f}")})


def filling(options):
    """The first epoch from a bucket, with and without a cache to fill. Needs --images."""
    with photographs(options, 5000) as (server, _):
        table = Table(server)
        for kind in ("decoded", "raw"):
            table.add(f"Caching {kind}", "caching.first_epoch", cache=kind, against=["Uncached"])
        table.add("Uncached", "caching.first_epoch", cache=None)
        for title, kind in {"ImageDecoder, caching raw": "raw", "ImageDecoder": None}.items():
            rivals = ["ImageDecoder"] * bool(kind)
            table.add(title, "caching.first_epoch", cache=kind, by_decoder=True, against=rivals)
        compare("First epoch", table, options.rounds, RATE)


def cache_memory(options):
    """Memory while caching many small samples. One run of each is enough for this."""
    with Server() as server:
        table = Table(server)
        for count in (100_000, 1_000_000):
            table.add(f"{count:,} samples", "caching.memory", count=count)
        compare("Cache memory", table, 1, {"memory_mib": ("MiB", "{:,.0f}"), **SECONDS})


def checkpoints(options):
    """Saving and loading 1 GiB, against the vendors' connectors."""
    vendors = ["s3torchconnector", "bostorchconnector"]
    columns = SECONDS | {
        "memory_mib": ("Memory added, MiB", "{:,.0f}"),
        "cpu_s": ("The client's processor seconds", "{:.2f}"),
    }

    def run(title, function, ours, **shared):
        table = Table(server)
        for name, arguments in ours.items():
            table.add(name, function, against=vendors, **arguments, **shared)
        for vendor in vendors:
            table.add(vendor, function, client=vendor, is_peer=True, **shared)
        compare(title, table, options.rounds, columns)

    with Server(**STANDARD_PROFILE) as server:
        ours = {
            "tb.save, bos://, CRC32": {"client": "bos", "plain": False},
            "tb.save, s3://, CRC32": {"client": "s3", "plain": False},
            "tb.save, s3://, MD5": {"client": "s3", "checksum": "md5", "plain": False},
            "torch.save(tb.open)": {"client": "s3"},
        }
        run("Save", "saving.save", ours)
        server.delete("state.pt")
        for tensors in (64, 20_000):
            state = {f"layer{n}": torch.rand((1 << 28) // tensors) for n in range(tensors)}
            torch.save(state, file := io.BytesIO())
            server.put({f"{tensors}.pt": file.getvalue()})
            keys = tb.Credentials(server.access_key_id, server.secret_access_key)
            config = tb.StoreConfig(endpoint=server.endpoint, credentials=keys)
            (runs := tb.Checkpoints(f"s3://bucket/{tensors}", config=config)).save(1, state)
            runs.wait()
            del state, file, runs
            ours = {
                "tb.load": {"client": "s3", "way": "file"},
                "Checkpoints.load": {"client": "s3", "way": "checkpoint"},
                "Checkpoints.load(into=)": {"client": "s3", "way": "into"},
            }
            run(f"Load, {tensors:,} tensors", "saving.load", ours, tensors=tensors)


def background(options):
    """A background save of 1 GiB beside loops, against dcp.async_save; and on two ranks."""
    with Server(**STANDARD_PROFILE) as server:
        table = Table(server)
        table.add("Beside an idle loop", "saving.background", loop="idle")
        against = {"against": ["Beside an idle loop"]}
        table.add("Beside pure Python", "saving.background", loop="pure Python", **against)
        columns = SECONDS | {
            "held_s": ("Held up, s", "{:.2f}"),
            "first_held_s": ("The first time, s", "{:.2f}"),
            "cpu_s": ("The helper's processor seconds", "{:.2f}"),
        }
        compare("Complete in", table, options.rounds, columns)

        table, modes = Table(server), ["async_save, thread", "async_save, process"]
        table.add("Checkpoints.save", "saving.background", loop="training", against=modes)
        for title in modes:
            mode = title.split()[-1]
            table.add(title, "saving.background", loop="training", mode=mode, is_peer=True)
        columns = {"lost_s": ("Training lost, s", "{:.2f}"), **columns}
        compare(
            "Beside training", table, options.rounds, {k: columns[k] for k in list(columns)[:4]}
        )

        table = Table(server)
        table.add("2 ranks", "saving.on_ranks", ranks=2, against=["1 rank"])
        table.add("1 rank", "saving.on_ranks", ranks=1)
        compare("Each rank with two connections", table, options.rounds, SECONDS)


def large_save(options):
    """The memory that saving 10 GiB takes, run once."""
    with Server(**STANDARD_PROFILE) as server:
        table = Table(server)
        table.add("10 GiB", "saving.save", client="bos", tensors=640, gib=10, plain=False)
        compare("Save", table, 1, SECONDS | {"memory_mib": ("Memory added, MiB", "{:,.0f}")})


def step(options):
    """A training step of LeNet-5, by the Executor and by a bare PyTorch loop."""
    with Server() as server:
        table = Table(server)
        for data, workers in [("tensors", 0), ("images", 0), ("images", 2)]:
            table.add(f"{data}, {workers} workers", "stepping.in_turns", data=data, workers=workers)
        columns = {
            "cost": ("Executor over bare loop", "{:.3f}"),
            "ours_ms": ("Executor, ms", "{:.2f}"),
            "bare_ms": ("Bare loop, ms", "{:.2f}"),
        }
        compare("LeNet-5", table, options.rounds, columns)


def ranks(options):
    """A step of 50 million parameters on two ranks, by the Executor and by plain DDP."""
    with Server() as server:
        table = Table(server)
        table.add("2 ranks", "stepping.on_two_ranks")
        columns = {
            "cost": ("Executor over DDP", "{:.3f}"),
            "ours_ms": ("Executor, ms", "{:.0f}"),
            "bare_ms": ("DDP, ms", "{:.0f}"),
        }
        compare("Linear layers", table, options.rounds, columns)


def restart(options):
    """To the first step at 90% of an epoch of a million lines, beside each framework's own way."""
    with Server(**STANDARD_PROFILE) as server:
        for part in range(4):
            numbers = range(part * 250_000, (part + 1) * 250_000)
            text = b"".join(b'{"n": %d, "text": "%s"}\n' % (n, b"x" * 200) for n in numbers)
            server.put({f"lines/{part}.jsonl": text})
        table, preparing = Table(server), Table(server)
        for home in ("Plain loop", "Accelerate", "Lightning", "Trainer", "Executor"):
            for way in ("fresh", "resumed", "theirs")[: 2 if home == "Executor" else 3]:
                table.add(f"{home}, {way}", "restarting.first_step", home=home, way=way)
                if way == "resumed" or (way == "theirs" and home in ("Lightning", "Trainer")):
                    preparing.add("", "restarting.first_step", home=home, way=way, prepares=True)
                    preparing[""][0].run()
        compare("Restart", table, options.rounds, SECONDS)


def copying(options):
    """torchbucket cp, down and up, against rclone and boto3; and its memory with 200,000 files."""
    loads = {
        "20,000 files": (20_000, OBJECT_SIZE),
        "2 GiB": (1, 2 << 30),
        "200,000 files": (200_000, 1000),
    }
    for load, (count, size) in loads.items():
        with Server(**STANDARD_PROFILE) as server, tempfile.TemporaryDirectory() as folder:
            contents = [os.urandom(size) for _ in range(min(count, 2000))]
            files = {f"{n // 1000:03}/{n:06}.bin": contents[n % 2000] for n in range(count)}
            server.put({f"data/{name}": data for name, data in files.items()})
            for name, data in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(data)
            del contents, files, data
            peers = {"20,000 files": ["rclone", "boto3"], "2 GiB": ["rclone"]}.get(load, [])
            for way in ("down", "up"):
                table = Table(server)
                for tool in ("torchbucket", *peers):
                    rivals = peers if tool == "torchbucket" else []
                    table.add(
                        tool, "copying.copy", tool=tool, way=way, folder=folder, against=rivals
                    )
                columns = {
                    "mb_per_s": ("MB/s", "{:,.0f}"),
                    **SECONDS,
                    "memory_mib": ("MiB", "{:,.0f}"),
                }
                compare(f"{load}, {way}", table, options.rounds if peers else 1, columns)


def starting(options):
    """The whole time of `torchbucket ls` on a small folder."""
    with Server(**STANDARD_PROFILE) as server:
        server.put({f"data/{number}": b"" for number in range(10)})
        (table := Table(server)).add("torchbucket ls", "copying.start")
        compare("Start", table, options.rounds, SECONDS)


NEED_IMAGES = [decoding, cache, filling]
SUITES = {
    suite.__name__: suite
    for suite in (
        reading,
        unchanged,
        loader,
        stores,
        wrappers,
        shards,
        lines,
        corpora,
        tokens,
        packing,
        scale,
        listing,
        manifest,
        *NEED_IMAGES,
        cache_memory,
        checkpoints,
        background,
        large_save,
        step,
        ranks,
        restart,
        copying,
        starting,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="benchmarks/run",
        epilog="\n".join(f"{name:14}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", help="by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--images", type=Path, help="a folder of class folders of JPEG photographs")
    parser.add_argument(
        "--beside", metavar="PYTHON", help="compare with the torchbucket of that environment"
    )
    kinds = ["parquet", "jsonl.zst", "jsonl.gz"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds, help="for corpora")
    options = parser.parse_args()
    if options.beside:
        os.environ[OTHER_VERSION] = os.path.abspath(options.beside)
    for name in options.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name!r}")
    failed = []
    for name in options.suites or SUITES:
        if SUITES[name] in NEED_IMAGES and not options.images:
            print(f"\nSkipping {name}, which needs --images")
            continue
        try:
            SUITES[name](options)
        except ContestantError as error:  # one broken suite must not end a run of hours
            print(error, file=sys.stderr)
            failed.append(name)
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}")
