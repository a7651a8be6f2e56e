"""A small two-task job, and a way to run functions as ranks without importing torch each time."""

import gc
import json
import multiprocessing
import os
import sys
import threading
import time
import traceback
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import MeanAbsoluteError, SumMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

import torchbucket as tb


class Points:
    """(features, label, index). `noise` is a random augmentation."""

    classes = ("low", "middle", "high")

    def __init__(self, size, noise=0.0):
        self.size, self.noise = size, noise

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        features = torch.tensor([index % 3, index / self.size, 1.0]) + self.noise * torch.rand(3)
        return features, index, index % 3


class Net(nn.Module):
    """Each task leaves the other's head unused."""

    def __init__(self, dropout=0.0, norm=False):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Dropout(dropout)) for width in (3, 8)
        )
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.heads = nn.ModuleDict({"kind": nn.Linear(8, 3), "size": nn.Linear(8, 1)})

    def encode(self, features):
        for block in self.blocks:
            features = block(features)
        return self.norm(features)

    def forward(self, features):
        return self.heads["kind"](self.encode(features))


class Counting:
    """A callback with state, which also draws random numbers."""

    def __init__(self):
        self.total = 0.0

    def __call__(self, executor):
        self.total += 1 + float(torch.rand(()))
        return {"counted": self.total}

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def kind_inputs(model, batch):
    return model(batch[0]), batch[2]


def size_inputs(model, batch):
    return model.heads["size"](model.encode(batch[0]))[:, 0], batch[1] / 10


def build(output, *, sizes=(22, 13), noise=0.0, dropout=0.0, norm=False, spy=None, **options):
    """`spy(task, model, batch)` is called before each loss."""
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)  # rank 0's must win
    model = Net(dropout, norm)
    model.blocks[0].requires_grad_(not options.pop("frozen", False))

    def kind_loss(model, batch):
        spy and spy("kind", model, batch)
        return functional.cross_entropy(*kind_inputs(model, batch))

    def size_loss(model, batch):  # (sum, count), with counts that differ from sample to sample
        spy and spy("size", model, batch)
        guess, truth = size_inputs(model, batch)
        counts = batch[1] % 4
        return ((guess - truth) ** 2 * counts).sum(), counts.sum()

    tasks = [
        tb.Task(
            "kind",
            train=Points(sizes[0], noise),
            valid=Points(13),
            test=Points(2),
            loss=kind_loss,
            metrics={"accuracy": MulticlassAccuracy(3), "auroc": MulticlassAUROC(3)},
            metric_inputs=kind_inputs,
        ),
        tb.Task(
            "size",
            train=Points(sizes[1], noise),
            valid=Points(7),
            loss=size_loss,
            weight=0.5,
            metrics={"error": MeanAbsoluteError()},
            metric_inputs=size_inputs,
        ),
    ]
    make = getattr(torch.optim, options.pop("optimizer", "Adam"))
    optimizer = make(model.parameters(), options.pop("lr", 0.01))
    defaults = {"batch_size": 6, "epochs": 3, "checkpoint_every_steps": 2, "device": "cpu"}
    return tb.Executor(model, tasks, optimizer=optimizer, output=output, **defaults | options)


def read_log(output):
    """Without the speeds, which differ from run to run."""
    rows = map(json.loads, Path(output, "log.jsonl").read_text().splitlines())
    return [{k: row[k] for k in row.keys() - {"samples_per_s", "data_wait"}} for row in rows]


def assert_same_weights(one, other, tolerance=0.0):
    first, second = (tb.load(f"{output}/model.pt") for output in (one, other))
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def run_ranks(count, folder, function, *arguments, limit_s=120, **options):
    """Returns each rank's exit code, and what it printed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "torch._dynamo",
            "torch.distributed.fsdp",
            "torchmetrics",
            "torchbucket.train",
            "torchbucket.checkpoint.layouts._sharded",
        ]
    )
    place = Path(folder, f"ranks-{uuid.uuid4().hex}")
    place.mkdir(parents=True)
    processes = [
        context.Process(target=_as_rank, args=(rank, count, place, function, arguments, options))
        for rank in range(count)
    ]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + limit_s
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
    return codes, [(place / str(rank)).read_text() for rank in range(count)]


def succeed(count, folder, function, *arguments, **options):
    codes, outputs = run_ranks(count, folder, function, *arguments, **options)
    assert codes == [0] * count, "\n".join(outputs)
    return outputs


def _as_rank(rank, count, place, function, arguments, options):
    gc.freeze()  # a collection would copy the fork server's memory
    os.setsid()  # so that a signal to the group reaches this rank and its workers alone
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    log = os.open(place / str(rank), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if count > 1:
        dist.init_process_group("gloo", f"file://{place}/meeting", rank=rank, world_size=count)
    code = 0
    try:
        function(*arguments, **options)
    except SystemExit as exit:
        code = exit.code
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


def train(output, *, signal=None, **options):
    """`signal` is (number, rank, step, seconds later); it goes to that rank and its workers."""

    def alarm(executor):
        time.sleep(0.002)
        if signal and (executor.rank, executor.step) == signal[1:3]:
            threading.Timer(signal[3], os.killpg, (0, signal[0])).start()

    callbacks = [tb.Callback(alarm, every_steps=1), tb.Callback(Counting(), every_steps=3)]
    callbacks.append(tb.Callback(Counting(), every_epochs=1))
    scores = build(output, callbacks=callbacks, **options).train()
    print("SCORES", json.dumps(scores))


def scores_in(output):
    return json.loads(output.split("SCORES")[1].splitlines()[0])


def train_watched(output, *, stop_at=None, limit=None, **options):
    """Prints each training batch. Ranks above 0 run out of memory beyond `limit` samples."""

    def spy(task, model, batch):
        if limit is not None and executor.rank and len(batch[0]) > limit:
            raise torch.cuda.OutOfMemoryError
        if model.training:
            if executor.step == stop_at:
                raise SystemExit(3)
            print("BATCH", json.dumps([executor.step, task, batch[1].tolist()]), flush=True)

    executor = build(output, spy=spy, **options)
    print("SCORES", json.dumps(executor.train()))


def batches_in(outputs):
    """By step, the task and its samples over all ranks."""
    steps = {}
    for line in "\n".join(outputs).splitlines():
        if line.startswith("BATCH"):
            step, task, samples = json.loads(line[6:])
            steps.setdefault(step, [task]).extend(samples)
    return steps


def check_then_thaw(output, **options):
    """The first block starts frozen, and a callback thaws it."""

    def thaw(executor):
        if executor.step == 3:
            executor.model.requires_grad_(True)

    executor = build(output, frozen=True, callbacks=[tb.Callback(thaw, every_steps=1)], **options)
    executor.check()
    executor.train()


def use_verbs(output, **options):
    executor = build(output, **options)
    print(executor.check())
    executor.predict(Points(13), f"{output}/predictions.jsonl", task="kind")
    executor.deploy()


def own_loaders():
    """For scoring `Points(7)`, each in one of the ways that users divide it over ranks."""
    data, rank = Points(7), dist.get_rank()
    shuffled = DistributedSampler(data)
    return {
        "sampler": DataLoader(data, 2, sampler=shuffled),
        "batch_sampler": DataLoader(data, batch_sampler=BatchSampler(shuffled, 2, False)),
        "whole": DataLoader(data, 2),
        "whole_shuffled": DataLoader(data, 2, shuffle=True),
        "whole_at_once": DataLoader(data, 7),
        "unbatched": DataLoader(list(DataLoader(data, 2)), None),
        "own_parts": DataLoader([data[n] for n in range(rank, 7, 3)], 2),
        # Of one length, so that only their content tells them apart.
        "equal_parts": DataLoader([data[n] for n in range(rank, 6, 3)], 2),
        "padded": tb.Loader(data, 2),
        "alone": tb.Loader(data, global_batch_size=2, rank=0, world_size=1),
    }


def point_named(item):
    return Points(7)[int(item.read())]


def score_own_loaders(output, fsdp):
    """Sample n adds 10 ** n to the score "seen", so each digit says how often one was counted."""
    loaders = own_loaders()
    stream = tb.ObjectStream.from_prefix(f"{output}/numbers", transform=point_named)
    loaders["stream"] = DataLoader(stream, 2)
    loaders["stream_in_workers"] = DataLoader(stream, 3, num_workers=2)
    lengths = [len(loader) for loader in loaders.values()]
    tasks = [
        tb.Task(
            name,
            train=Points(7),
            valid=loader,
            loss=lambda model, batch: (model(batch[0]).sum() * 0 + batch[1].sum(), len(batch[1])),
            metrics={"seen": SumMetric()},
            metric_inputs=lambda _, batch: (10 ** batch[1],),
        )
        for name, loader in loaders.items()
    ]
    optimizer = torch.optim.SGD((model := Net()).parameters(), 0.1)
    options = {"output": output, "batch_size": 3, "device": "cpu", "fsdp": fsdp}
    print(
        "SCORES", json.dumps(tb.Executor(model, tasks, optimizer=optimizer, **options).evaluate())
    )
    assert lengths == [len(loader) for loader in loaders.values()]


class Flawed(Points):
    def __init__(self, size, bad):
        super().__init__(size)
        self.bad = bad

    def __getitem__(self, index):
        return 1 / 0 if index in self.bad else super().__getitem__(index)


def train_flawed(output, bad, *, stop_at=None, epochs=1):
    """16 samples, of which each rank may replace one in an epoch."""

    def stop(executor):
        if executor.step == stop_at:
            raise SystemExit(3)

    task = tb.Task("t", train=Flawed(16, bad), loss=lambda model, batch: model(batch[0]).mean())
    optimizer = torch.optim.SGD((model := Net()).parameters(), 0.1)
    options = {"batch_size": 2, "checkpoint_every_steps": 1, "max_bad_samples": 1, "device": "cpu"}
    options |= {"epochs": epochs, "callbacks": [tb.Callback(stop, every_steps=1)]}
    tb.Executor(model, [task], optimizer=optimizer, output=output, **options).train()


def steps_of_samples(output):
    """The samples of each of `train_flawed`'s steps in the first epoch."""
    steps = []

    def loss(model, batch):
        steps.append(batch[1].tolist())
        return model(batch[0]).mean()

    optimizer = torch.optim.SGD((model := Net()).parameters(), 0.1)
    task = tb.Task("t", train=Points(16), loss=loss)
    tb.Executor(model, [task], optimizer=optimizer, output=output, batch_size=2).train()
    return steps


if __name__ == "__main__":
    train(sys.argv[1], dropout=0.2, noise=0.1)
