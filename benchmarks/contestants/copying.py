"""Copying a tree as a whole command, start-up included. What arrived is checked afterwards."""

import filecmp
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchbucket.storage import connect, run

TORCHBUCKET = Path(sys.executable).parent / "torchbucket"
RCLONE = Path(__file__).parents[2] / ".tools/rclone/bin/rclone"
# As many parts at once as our budget allows us, and no requests that it can do without.
RCLONE_FLAGS = """--transfers 64 --checkers 64 --fast-list --use-server-modtime --s3-no-check-bucket
    --s3-no-head --s3-disable-checksum --multi-thread-streams 24
    --s3-upload-concurrency 24 --s3-chunk-size 8M
    --s3-provider Other --s3-env-auth --config /dev/null"""
BOTO3_FILES = 4000  # all 20,000 would take it a minute


def copy(tool, way, folder):
    remote = "bucket/data" if way == "down" else "bucket/copy"
    local = os.path.abspath("copy") if way == "down" else folder
    names = sorted(str(path.relative_to(folder)) for path in Path(folder).glob("*/*"))
    ends = [f":s3:{remote}" if tool == "rclone" else f"s3://{remote}", local]
    ends = ends if way == "down" else ends[::-1]
    os.sync()
    if tool == "boto3":
        names = names[:BOTO3_FILES]
        seconds, memory_mib = with_boto3(way, remote.partition("/")[2], local, names), peak_mib()
    elif tool == "rclone":
        endpoint = ["--s3-endpoint", os.environ["AWS_ENDPOINT_URL"]]
        flags = RCLONE_FLAGS.split() + ["--s3-no-head-object"] * (way == "down")
        seconds, memory_mib = timed([RCLONE, "copy", *ends, *endpoint, *flags])
    else:
        seconds, memory_mib = timed([TORCHBUCKET, "cp", *ends])

    sizes = {f"copy/{name}": os.path.getsize(f"{folder}/{name}") for name in names}
    if way == "down":
        assert filecmp.cmpfiles(folder, local, names, shallow=False)[0] == names
    else:
        store, _ = connect("s3://bucket")
        assert {info.key: info.size for page in store.scan("copy/") for info in page} == sizes
        run(store.delete_many, list(sizes))
    return {
        "mb_per_s": sum(sizes.values()) / seconds / 1e6,
        "seconds": seconds,
        "memory_mib": memory_mib,
    }


def start():
    return {"seconds": timed([TORCHBUCKET, "ls", "s3://bucket/data"])[0]}


def timed(command):
    started_at = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    assert status == 0
    return time.perf_counter() - started_at, usage.ru_maxrss / 1024


def peak_mib():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def with_boto3(way, prefix, local, names):
    """It is given the names, and is timed without its start."""
    import boto3
    import botocore.config

    client = boto3.client("s3", config=botocore.config.Config(max_pool_connections=16))

    def one(name):
        path, place = Path(local, name), {"Bucket": "bucket", "Key": f"{prefix}/{name}"}
        if way == "up":
            client.put_object(Body=path.read_bytes(), **place)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(client.get_object(**place)["Body"].read())

    started_at = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(one, names))
    return time.perf_counter() - started_at
