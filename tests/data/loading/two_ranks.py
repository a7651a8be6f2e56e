"""Two gloo ranks that know each other only through the process group, not through variables."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import torchbucket as tb
from samples import number


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    dataset = tb.ObjectDataset.from_prefix(
        "s3://bucket/d", transform=number, group=dist.group.WORLD
    )
    report = {"loader": []}
    for batch in tb.Loader(dataset, 4, shuffle=True):
        dist.all_reduce(torch.ones(1))  # would hang if the ranks took different numbers of steps
        report["loader"] += batch.tolist()
    stream = tb.ObjectStream(dataset, shuffle=True)
    spawned = torch.utils.data.DataLoader(
        stream, None, num_workers=1, multiprocessing_context="spawn"
    )
    report["stream"] = list(spawned)
    try:
        tb.ObjectDataset.from_prefix("s3://bucket/none", group=dist.group.WORLD)
    except tb.NotFoundError as error:
        report["error"] = str(error)
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (sys.argv[1],), nprocs=2, start_method="fork")
