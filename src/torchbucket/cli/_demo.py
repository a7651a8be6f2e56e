"""Trying torchbucket without an account: `torchbucket demo` and `torchbucket serve`."""

from __future__ import annotations

import contextlib
import io
import shlex
import threading
import time
from pathlib import Path

from PIL import Image

import torchbucket as tb
from torchbucket._util.progress import say
from torchbucket.recipes import Project, read_config, read_idx_pair
from torchbucket.testing import Server

_SAMPLE = Path(__file__).parent / "fashion_mnist"
_CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split()  # noqa: SIM905
_CONFIG = """\
# Written by `torchbucket demo`, whose bucket lasts only while it runs. Put in
# your own URIs (local folders work too), then: torchbucket train config.toml
output = "bos://demo/runs/fashion"
epochs = 8
batch_size = 64
num_workers = 0

[model]
name = "lenet5"

[optimizer]
name = "AdamW"
lr = 0.003

[tasks.fashion]
recipe = "image-classification"
train = "bos://demo/fashion/train"
valid = "bos://demo/fashion/test"
"""


def run_demo(folder: Path) -> None:
    config_path, model_path = folder / "config.toml", folder / "model"
    is_ours = config_path.is_file() and config_path.read_bytes() == _CONFIG.encode()
    is_taken = any(path.exists() for path in (config_path, model_path, folder / "sneakers"))
    if folder.is_file() or (is_taken and not is_ours):
        raise tb.ConfigError(f"{folder} holds work of yours; choose another place with --folder")
    with tb.open(config_path, "w") as file:
        file.write(_CONFIG)

    with Server("demo", objects=(sample := _sample()), latency_s=0.02, log=False) as server:
        keys = tb.Credentials(server.access_key_id, server.secret_access_key)
        store = tb.StoreConfig(endpoint=server.endpoint, credentials=keys)
        say(f"Started a BOS server at {server.endpoint}, with 20 ms of latency")
        say(f"It has {len(sample):,} PNG objects in bos://demo/fashion/")
        config = read_config(config_path)
        executor = Project(config, store).executor
        (task,) = executor.tasks
        started_at = time.perf_counter()
        scores = executor.train()
        elapsed_s = time.perf_counter() - started_at
        executor.deploy(model_path)
        tb.copy("bos://demo/fashion/test/sneaker", folder / "sneakers", config=store)

    objects = config.epochs * (len(task.train) + len(task.valid))
    print(f"Accuracy: {scores['fashion/accuracy']:.1%} after {elapsed_s:.0f} s")
    print(f"Speed:    {objects / elapsed_s:,.0f} objects a second, training included")
    print(f"Config:   {config_path}\nModel:    {model_path}")
    places = (model_path, folder / "sneakers", folder / "predictions.csv")
    print(f"The bucket is gone. Next, try: torchbucket predict {shlex.join(map(str, places))}")


def serve_sample(port: int) -> None:
    try:
        server = Server(port=port, objects=(sample := _sample()), log=False)
    except OSError as error:
        raise tb.ConfigError(f"port {port} cannot be used; choose another with --port") from error
    with server, contextlib.suppress(KeyboardInterrupt):
        say(f"s3://bucket/fashion has {len(sample):,} pictures. In another terminal, run:\n")
        print(f"export AWS_ENDPOINT_URL={server.endpoint}")
        print(f"export AWS_ACCESS_KEY_ID={server.access_key_id}")
        print(f"export AWS_SECRET_ACCESS_KEY={server.secret_access_key}", flush=True)
        say("\nThe bucket is in memory. Ctrl-C ends it, and all that it holds is then lost.")
        threading.Event().wait()


def _sample() -> dict[str, bytes]:
    objects = {}
    for split in ("train", "test"):
        images, labels = read_idx_pair(f"{_SAMPLE}/{split}-images-idx3-ubyte.gz", None)
        for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
            objects[f"fashion/{split}/{_CLASSES[label]}/{number:05}.png"] = png.getvalue()
    return objects
