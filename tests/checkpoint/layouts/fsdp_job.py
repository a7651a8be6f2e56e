"""An FSDP2 model on some gloo ranks: python fsdp_job.py FOLDER ROLE WORLD_SIZE."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchbucket as tb


def whole(state):
    moments = state["optimizer"]["state"]["0.weight"]["exp_avg"].full_tensor()
    return {name: value.full_tensor() for name, value in state["model"].items()} | {"m": moments}


def work(rank, folder, role, world_size):
    dist.init_process_group("gloo", f"file://{folder}/{role}", rank=rank, world_size=world_size)
    torch.manual_seed(world_size)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.Adam(model.parameters())
    runs = tb.Checkpoints("bos://bucket/run", config=tb.StoreConfig(max_attempts=2))

    def step():
        model(torch.rand(4, 5)).sum().backward()
        optimizer.step()
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if role == "load":
        state = runs.load(into=step() | {"note": ""}).state
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        torch.testing.assert_close(whole(loaded), torch.load(f"{folder}/2.pt"), rtol=0, atol=0)
        assert state["note"] == "step 2"
    else:
        for number in (1, 2, 3):  # the test makes one rank's upload fail at step 3
            state = step() | {"note": f"step {number}"}
            expected = whole(state)
            if rank == 0:
                torch.save(expected, f"{folder}/{number}.pt")
            runs.save(number, state)
        try:
            runs.wait()
        except tb.UnavailableError:
            print(f"rank {rank} raised", flush=True)
        try:
            runs.save(4, state | {"note": range(1) if rank else ""})
        except tb.ConfigError:
            print(f"rank {rank} refused", flush=True)
        dcp.async_save(state, storage_writer=tb.StorageWriter("bos://bucket/plain")).result()
    dist.destroy_process_group()


if __name__ == "__main__":
    count = int(sys.argv[3])
    torch.multiprocessing.start_processes(work, (*sys.argv[1:3], count), count, start_method="fork")
