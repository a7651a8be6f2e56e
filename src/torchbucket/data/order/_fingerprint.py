"""What a saved position is tied to, through any stack of datasets."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from torchbucket.data._stacks import offers


def is_image_folder(dataset: Any) -> bool:
    """Whether it is torchvision's `ImageFolder` or the like: sample i is file `samples[i]`."""
    module = sys.modules.get("torchvision.datasets.folder")
    return bool(module and type(dataset).__getitem__ is module.DatasetFolder.__getitem__)


def tokenizers_of(dataset: Any) -> list[str]:
    """Those that it packs with, each as its name and then a digest in brackets."""
    return dataset._tokenizers() if offers(dataset, "_tokenizers") else []


def digests_in(tokenizers: object) -> list[str]:
    """A tokenizer's name is often a folder, which differs between machines."""
    return re.findall(r"\((\w{12})\)", str(tokenizers))


def fingerprint_of_values(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def fingerprint(dataset: Any) -> str:
    """Of a dataset that offers none, only the length is known."""
    if offers(dataset, "fingerprint"):
        return str(dataset.fingerprint())
    getter = type(dataset).__getitem__
    if getter is Subset.__getitem__:
        content = (
            fingerprint(dataset.dataset).encode() + np.asarray(dataset.indices, "<i8").tobytes()
        )
    elif getter is ConcatDataset.__getitem__:
        content = " ".join(map(fingerprint, dataset.datasets)).encode()
    elif is_image_folder(dataset):
        root = os.fspath(dataset.root)
        rows = [
            (os.fspath(path).removeprefix(root).lstrip("/"), label)
            for path, label in dataset.samples
        ]
        content = repr(rows).encode()
    else:
        return f"{type(dataset).__name__} of {len(dataset)}"
    return hashlib.sha256(content).hexdigest()[:32]
