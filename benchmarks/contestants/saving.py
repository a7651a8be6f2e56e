"""Saving and loading a state dict. It runs in both environments, so imports are late."""

import os
import re
import time
from pathlib import Path

import torch

GIB = 1 << 30


def make_state(tensors, gib, touch=True):
    make = torch.rand if touch else torch.empty
    return {f"layer{n}": make(gib * GIB // 4 // tensors) for n in range(tensors)}


def opener(client, checksum):
    """Functions that open the checkpoint for writing and for reading, and its URI and config."""
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    if client == "s3torchconnector":
        from s3torchconnector import S3Checkpoint, S3ClientConfig

        checkpoint = S3Checkpoint("us-east-1", endpoint, S3ClientConfig(force_path_style=True))
        return checkpoint.writer, checkpoint.reader, "s3://bucket/state.pt", None
    if client == "bostorchconnector":
        from bostorchconnector import BosCheckpoint, BosClientConfig

        checkpoint = BosCheckpoint(endpoint, BosClientConfig(log_path=os.path.expanduser("~/log")))
        return checkpoint.writer, checkpoint.reader, "bos://bucket/state.pt", None
    import torchbucket as tb

    config = tb.StoreConfig(checksum=checksum)
    return (
        lambda uri: tb.open(uri, "wb", config=config),
        lambda uri: tb.open(uri, config=config),
        f"{client}://bucket/state.pt",
        config,
    )


def measured(work):
    """Time `work`, and find how far above its starting point the process's memory rose."""

    def memory(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - start, "memory_mib": memory("VmHWM") - before}


def save(client, tensors=64, gib=1, checksum="crc32"):
    # A larger state is never written to, so that it and the server's copy both fit in memory.
    state, (writer, _, uri, _) = make_state(tensors, gib, touch=gib == 1), opener(client, checksum)

    def work():
        with writer(uri) as file:
            torch.save(state, file)

    result = measured(work)
    with writer(uri) as file:  # so that the server can use that memory again for the next run
        file.write(b"small")
    return result


def load(client, tensors=64, plain=True):
    _, reader, uri, config = opener(client, "crc32")
    uri, loaded = uri.replace("state", str(tensors)), {}
    if not plain:
        from torchbucket import load

    def work():
        if plain:
            with reader(uri) as file:
                loaded.update(torch.load(file))
        else:
            loaded.update(load(uri, config=config))

    result = measured(work)
    assert len(loaded) == tensors
    return result


def background(loop):
    """How long `save` holds up a loop, and how the two fare side by side."""
    import torchbucket as tb

    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.rand(64, 256)

    def train():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    work = train if loop == "training" else lambda: sum(n * n for n in range(2000))

    def spin(is_done):
        count, start = 0, time.perf_counter()
        while not is_done(time.perf_counter() - start):
            work()
            count += 1
        return count / (time.perf_counter() - start), time.perf_counter() - start

    state, runs = make_state(64, 1), tb.Checkpoints("bos://bucket/run", keep=1)
    first = measured(lambda: runs.save(1, state))
    runs.wait()
    work()
    alone, _ = spin(lambda seconds: seconds > 1)
    second = measured(lambda: runs.save(2, state))
    beside, upload_s = spin(lambda _: runs._saving._is_done.is_set())
    verified = measured(runs.load)
    return {
        "seconds": upload_s,
        "held_s": second["seconds"],
        "first_held_s": first["seconds"],
        "loop_speed": beside / alone,
        "load_s": verified["seconds"],
    }
