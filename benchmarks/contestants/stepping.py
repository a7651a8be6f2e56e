"""LeNet-5 on images in memory, in batches of 64, on one thread.

A shared machine's speed drifts by more than the difference in question, so the Executor and the
bare loop take turns of 20 steps in one process, each with its own model, data and workers.
"""

import contextlib
import multiprocessing
import os
import socket
import time

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_tensor

import torchbucket as tb
from torchbucket.recipes.vision._lenet import LeNet5

SAMPLES, BATCH, TURN, STEPS = 32_000, 64, 20, 540


class Images:
    """As torchvision's MNIST serves them."""

    def __init__(self, pixels, labels):
        self.pixels, self.labels = pixels, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return to_tensor(Image.fromarray(self.pixels[index])), int(self.labels[index])


def parts(data):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    choose = np.random.default_rng(0)
    pixels, labels = choose.integers(0, 256, (SAMPLES, 28, 28), np.uint8), np.arange(SAMPLES) % 10
    dataset = Images(pixels, labels)
    if data == "tensors":
        dataset = TensorDataset(torch.tensor(pixels)[:, None] / 255, torch.tensor(labels))
    model = LeNet5()
    return dataset, model, torch.optim.AdamW(model.parameters())


def loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def bare_steps(data, workers):
    dataset, model, optimizer = parts(data)
    loader = DataLoader(dataset, BATCH, True, num_workers=workers, persistent_workers=workers > 0)
    while True:
        for batch in loader:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
            yield


def in_turns(data, workers):
    """The Executor has its defaults, so its time includes logs, a checkpoint and an epoch's end."""
    dataset, model, optimizer = parts(data)
    bare, marks = bare_steps(data, workers), []

    def bare_turn(executor):
        marks.append(time.perf_counter())
        if executor.step == STEPS:
            raise SystemExit
        for _ in range(TURN):
            next(bare)
        marks.append(time.perf_counter())

    with contextlib.suppress(SystemExit):
        tb.Executor(
            model,
            [tb.Task("digits", train=dataset, loss=loss)],
            optimizer=optimizer,
            output="run",
            batch_size=BATCH,
            epochs=2,
            num_workers=workers,
            device="cpu",
            callbacks=[tb.Callback(bare_turn, every_steps=TURN)],
        ).train()
    turns_ms = np.diff(marks)[2:] * 1000 / TURN  # without the start of either
    bare_ms, ours_ms = turns_ms[0::2].mean(), turns_ms[1::2].mean()
    seconds = marks[-1] - marks[2]
    return {"cost": ours_ms / bare_ms, "ours_ms": ours_ms, "bare_ms": bare_ms, "seconds": seconds}


def _as_rank(rank, port, results):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)

    def parts():
        layers = [part for _ in range(12) for part in (nn.Linear(2048, 2048), nn.ReLU())]
        return (model := nn.Sequential(*layers)), torch.optim.SGD(model.parameters(), 1e-3)

    def square(model, batch):
        return model(batch[0]).square().mean()

    (plain, plain_optimizer), (model, optimizer) = parts(), parts()
    plain, data, marks = DistributedDataParallel(plain), torch.randn(64 * 100, 2048), []

    def plain_turn(executor):
        marks.append(time.perf_counter())
        if executor.step == 27:
            raise SystemExit
        for _ in range(3):
            plain_optimizer.zero_grad()
            square(plain, [data[:32]]).backward()
            plain_optimizer.step()
        marks.append(time.perf_counter())

    task = tb.Task("t", train=TensorDataset(data), loss=square)
    options = {"batch_size": 64, "callbacks": [tb.Callback(plain_turn, every_steps=3)]}
    with contextlib.suppress(SystemExit):
        tb.Executor(model, [task], optimizer=optimizer, output="run", **options).train()
    turns_ms = np.diff(marks)[2:] * 1000 / 3
    bare_ms, ours_ms = turns_ms[0::2].mean(), turns_ms[1::2].mean()
    result = {"cost": ours_ms / bare_ms, "ours_ms": ours_ms, "bare_ms": bare_ms}
    results.put(result | {"seconds": marks[-1] - marks[2]})


def on_two_ranks():
    """50 million parameters, beside plain DDP, in turns of three steps."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    results = multiprocessing.SimpleQueue()
    torch.multiprocessing.start_processes(_as_rank, (port, results), 2, start_method="fork")
    return results.get()
