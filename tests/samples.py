"""Datasets and transforms that spawned workers can import."""

import io
import random

import numpy as np
import torch
from PIL import Image


def number(item):
    return int(item.read())


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def number_with_draws(item):
    return number(item), *draws()


class RandomNumbers:
    """Sample i is i, with a draw from each of the three generators."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return range(self.size)[index], *draws()


def numbered(count, folder="d"):
    return {f"{folder}/{n:05}": str(n).encode() for n in range(count)}


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def shaded_images(count, folder):
    """Noise in two classes that any model can tell apart."""
    noise = np.random.default_rng(0).integers(0, 100, (count, 28, 28), np.uint8)
    return {
        f"{folder}/{('dark', 'light')[n % 2]}/{n}.png": png(noise[n] + np.uint8(150 * (n % 2)))
        for n in range(count)
    }
