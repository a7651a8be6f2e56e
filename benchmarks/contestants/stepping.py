"""Epochs of LeNet-5 on 60,000 images in memory, in batches of 64, on one thread."""

import time

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_tensor

import torchbucket as tb
from torchbucket.recipes._lenet import LeNet5

SAMPLES, BATCH, WARM_UP, STEPS = 60_000, 64, 100, 1100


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


def result(times):
    seconds = times[-1] - times[0]
    return {"per_s": (STEPS - WARM_UP) / seconds, "seconds": seconds}


def executor(data, workers):
    """With its defaults, so the time includes logging, an epoch's end and three checkpoints."""
    dataset, model, optimizer = parts(data)
    times = []

    def note(executor):
        times.append(time.perf_counter())
        if executor.step == STEPS:
            raise SystemExit

    try:
        tb.Executor(
            model,
            [tb.Task("digits", train=dataset, loss=loss)],
            optimizer=optimizer,
            output="run",
            batch_size=BATCH,
            epochs=2,
            num_workers=workers,
            device="cpu",
            callbacks=[tb.Callback(note, every_steps=WARM_UP)],
        ).train()
    except SystemExit:
        return result(times)


def bare(data, workers):
    dataset, model, optimizer = parts(data)
    loader = DataLoader(dataset, BATCH, True, num_workers=workers, persistent_workers=workers > 0)
    times = []
    for step, batch in enumerate((batch for _ in range(2) for batch in loader), start=1):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        if step % WARM_UP == 0:
            times.append(time.perf_counter())
        if step == STEPS:
            return result(times)
