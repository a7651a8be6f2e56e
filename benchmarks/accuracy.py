"""Trains the language examples from a loopback bucket, and prints their test scores and times.

python benchmarks/accuracy.py --english UD_English-EWT --chinese UNER_Chinese-GSDSIMP
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import HERE, STANDARD_PROFILE, Contestant

from torchbucket.testing import Server

EXAMPLES = {"english": "*.conllu", "chinese": "*.iob2"}


def children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(example, folder, threads):
    paths = sorted(folder.rglob(EXAMPLES[example]))
    if not paths:
        sys.exit(f"{folder} has no {EXAMPLES[example]} files")
    config = HERE.resolve().parent / "examples" / "language" / f"{example}.toml"
    command = [sys.executable, "-m", "torchbucket", "train", config]
    for setting in ("data=bos://bucket/data", "output=bos://bucket/run", "device=cpu"):
        command += ["--set", setting]
    with Server(**STANDARD_PROFILE) as server, tempfile.TemporaryDirectory() as home:
        server.put({f"data/{path.relative_to(folder)}": path.read_bytes() for path in paths})
        variables = Contestant(example, "", server)._environment(home)
        variables["OMP_NUM_THREADS"] = str(threads)
        started_at, cpu_before = time.monotonic(), children_cpu_s()
        subprocess.run(command, env=variables, cwd=home, check=True)
        wall_s, cpu_s = time.monotonic() - started_at, children_cpu_s() - cpu_before
        scores = json.loads(server.get("run/results.json"))["scores"]
    print(f"{example}: {len(paths):,} files, {threads} thread(s)")
    print(f"  {wall_s / 60:.1f} min, and {cpu_s / 60:.1f} min of processor time")
    for name, score in scores.items():
        if name.startswith("test/") and not name.endswith("/loss"):
            print(f"  {name}: {100 * score:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for example, pattern in EXAMPLES.items():
        parser.add_argument(f"--{example}", type=Path, help=f"a folder with the {pattern} files")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    folders = {example: folder for example in EXAMPLES if (folder := getattr(arguments, example))}
    if not folders:
        parser.error("give --english, --chinese or both")
    for example, folder in folders.items():
        run(example, folder, arguments.threads)
