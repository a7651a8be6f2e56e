"""The benchmark suites. Start them with benchmarks/run."""

import argparse
import hashlib
import os
import random
import tempfile
from pathlib import Path

import trustme
from harness import STANDARD_PROFILE, Table, compare

from torchbucket.testing import Fault, Server

OBJECTS, OBJECT_SIZE = 30_000, 110_000
RATE = {"per_s": ("Objects/s", "{:,.0f}")}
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


def decoding(options):
    """JPEG decoding from a bucket, against the same pipeline on local files. Needs --images."""
    photos = [path.read_bytes() for path in sorted(options.images.glob("*/*.jpg"))]
    objects = {f"data/{n % 5}/{n:05}.jpg": photos[n % len(photos)] for n in range(10_000)}
    with Server(**STANDARD_PROFILE) as server, tempfile.TemporaryDirectory() as folder:
        server.put(objects)
        for key, data in objects.items():
            Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, key).write_bytes(data)
        table = Table(server)
        table.add("Loader on s3://", "ours.decoding", against=["ImageFolder"])
        table.add("ImageFolder", "ours.decoding", folder=f"{folder}/data")
        compare("JPEG decoding", table, options.rounds, RATE)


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


SUITES = {suite.__name__: suite for suite in (reading, loader, decoding, listing, manifest)}
NEED_IMAGES = {"decoding"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="benchmarks/run",
        epilog="\n".join(f"{name:12}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", help="by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--images", type=Path, help="a folder of class folders of JPEG photographs")
    options = parser.parse_args()
    for name in options.suites or SUITES:
        if name not in SUITES:
            parser.error(f"there is no suite {name!r}")
        if name in NEED_IMAGES and not options.images:
            print(f"\nSkipping {name}, which needs --images")
        else:
            SUITES[name](options)
