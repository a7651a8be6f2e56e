"""One small training job in each of the five homes, and a launcher that forks its ranks.

The job has dropout, a random transform and a schedule. Each step notes its samples in a trace.
Importing the frameworks takes longer than all runs together, so one launcher serves many.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import torchbucket as tb
import torchbucket.train
from torchbucket.integrations.lightning import CheckpointIO, ExactResume
from torchbucket.integrations.transformers import Trainer
from torchbucket.storage import RemoteStore

OUTPUT, BATCH, EPOCHS = "bos://bucket/run", 4, 3
COMMITS = ("step-", "last.ckpt", "trainer_state.json")


def sample(item):
    number = int(item.read())
    return {"x": torch.tensor([number / 24, 1.0]) + torch.rand(2) / 9, "number": number}


class Job:
    """`stop` is how it ends at the start of its batch `at`: "kill", "term" or "upload"."""

    def __init__(self, folder, rank, ranks, stop=None, at=0, workers=0, accumulate=1, **more):
        self.folder, self.rank, self.ranks, self.more = Path(folder), rank, ranks, more
        self.stop, self.at, self.workers, self.accumulate = stop, at, workers, accumulate
        self.count = 0
        self.data = tb.ObjectDataset.from_prefix("bos://bucket/d", transform=sample)
        torch.manual_seed(0)
        self.model = Net(self)

    def loader(self, data=None, **options):
        options = {"global_batch_size": BATCH, "num_workers": self.workers, **options}
        return tb.Loader(data or self.data, shuffle=True, **options)

    def note(self, numbers):
        self.count += 1
        if self.count == self.at:
            self.end()
        with open(self.folder / f"trace-{self.rank}", "a") as file:
            print(numbers.tolist(), file=file)

    def end(self):
        if self.stop == "kill":
            for thread in threading.enumerate():
                if thread.name == "torchbucket-save":
                    thread.join()  # so that the test knows which checkpoint there is
            os.killpg(0, signal.SIGKILL)
        if self.stop == "term" and self.rank == self.ranks - 1:
            os.killpg(0, signal.SIGTERM)  # one rank alone, with its workers
        if self.stop == "upload":
            put = RemoteStore.put

            def put_or_die(store, key, *args, **kwargs):
                if key.rpartition("/")[2].startswith(COMMITS):
                    os.killpg(0, signal.SIGKILL)
                return put(store, key, *args, **kwargs)

            RemoteStore.put = put_or_die

    def finish(self):
        weights = [value.tolist() for value in self.model.state_dict().values()]
        (self.folder / f"weights-{self.rank}").write_text(json.dumps(weights))


class Net(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.note = job.note
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x, number, return_loss=True):
        if self.training:
            self.note(number)
        return {"loss": (self.layers(x)[:, 0] - number / 24).square().mean()}


def optimizer_and_schedule(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def plain(job):
    model = job.model
    if job.ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    loader, (optimizer, schedule) = job.loader(), optimizer_and_schedule(model)
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    run = tb.Run(OUTPUT, objects, every_steps=2)
    for _ in run.epochs(EPOCHS):
        for number, batch in enumerate(run.batches(loader), start=1):
            model(**batch)["loss"].backward()
            if number % job.accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        schedule.step()


def with_accelerate(job):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=job.accumulate)
    optimizer, schedule = optimizer_and_schedule(job.model)
    loader = job.loader()
    if job.more.get("stream"):
        stream = tb.ObjectStream(job.data, shuffle=True)
        loader = DataLoader(stream, BATCH // job.ranks, num_workers=job.workers)
    model, optimizer, loader = accelerator.prepare(job.model, optimizer, loader)
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    run = tb.Run(OUTPUT, objects, every_steps=2)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        schedule.step()


def accelerate_alone(job):
    """With its own save_state and load_state, and a check of what it gathers."""
    accelerator = accelerate.Accelerator(cpu=True)
    optimizer, _ = optimizer_and_schedule(job.model)
    valid = tb.Loader(job.data.split(17, 7)[1], 2, tail="exact")
    model, optimizer, loader, valid = accelerator.prepare(job.model, optimizer, job.loader(), valid)
    with contextlib.suppress(FileNotFoundError):
        accelerator.load_state(OUTPUT)
    for _ in range(loader.loader.epoch, EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if loader.loader.step % 2 == 0:
                accelerator.save_state(OUTPUT)
    gathered = [accelerator.gather_for_metrics(batch["number"]) for batch in valid]
    assert torch.cat(gathered).tolist() == [each["number"] for each in valid.loader.dataset]


def executor(job):
    train = job.loader() if job.more.get("own_loader") else job.data
    task = tb.Task("t", train=train, loss=lambda model, batch: model(**batch)["loss"])
    options = {"epochs": EPOCHS, "checkpoint_every_steps": 2, "num_workers": job.workers}
    optimizer, _ = optimizer_and_schedule(job.model)
    tb.Executor(
        job.model, [task], optimizer=optimizer, output=OUTPUT, batch_size=BATCH, device="cpu",
        scheduler="linear", **options,
    ).train()  # fmt: skip


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.net, self.job = job.model, job

    def training_step(self, batch):
        parts = batch if isinstance(batch, list) else [batch]
        joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        return self.net(**joined)["loss"]

    def on_train_batch_end(self, *_):
        self.net.layers[0].bias.data *= 0.99  # as an average of the weights would be kept

    def validation_step(self, batch):
        self.log("loss", self.net(**batch)["loss"], batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        optimizer, schedule = optimizer_and_schedule(self)
        if self.job.more.get("estimate"):
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]
        if self.job.more.get("validate"):
            # It never improves by this threshold, so a missed call shows in the weights.
            options = {"patience": 0, "factor": 0.5, "threshold": 0.99}
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)
            return [optimizer], [{"scheduler": schedule, "monitor": "loss"}]
        return [optimizer], [schedule]


class Data(lightning.LightningDataModule):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def train_dataloader(self):
        job = self.job
        if kind := job.more.get("stream"):
            stream = tb.ObjectStream(job.data, shuffle=True)
            kind = StatefulDataLoader if kind == "stateful" else DataLoader
            return kind(stream, BATCH // job.ranks, num_workers=job.workers)
        if job.more.get("several"):
            return [job.loader(), job.loader(job.data.split(16, 8)[1], seed=1)]
        return job.loader()

    def val_dataloader(self):
        return tb.Loader(self.job.data.split(20, 4)[1], 2) if self.job.more.get("validate") else []


def with_lightning(job):
    plugin, more = CheckpointIO(), job.more
    saver = ModelCheckpoint(OUTPUT, save_last=True, **more.get("saver", {"every_n_train_steps": 2}))
    options = {"max_epochs": EPOCHS, "limit_val_batches": 2 if more.get("validate") else 0}
    lightning.Trainer(
        accelerator="cpu",
        devices=job.ranks,
        strategy="ddp" if job.ranks > 1 else "auto",
        plugins=[plugin],
        callbacks=[saver] + [ExactResume()] * more.get("exact", True),
        accumulate_grad_batches=job.accumulate,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options | more.get("trainer", {}),
    ).fit(Module(job), datamodule=Data(job), ckpt_path="last")


def with_trainer(job):
    options = {"save_steps": 2, "num_train_epochs": EPOCHS, **job.more.get("arguments", {})}
    args = transformers.TrainingArguments(
        options.pop("output_dir", OUTPUT),
        per_device_train_batch_size=job.more.get("batch", BATCH // job.ranks),
        gradient_accumulation_steps=job.accumulate,
        learning_rate=0.05,
        dataloader_num_workers=job.workers,
        use_cpu=True,
        ddp_backend="gloo" if job.ranks > 1 else None,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    data = tb.ObjectStream(job.data, shuffle=True) if job.more.get("stream") else job.data
    trainer = Trainer(
        job.model, args, default_collate, train_dataset=data, eval_dataset=job.data.split(20, 4)[1]
    )
    trainer.train(resume_from_checkpoint=True)
    print("BEST", trainer.state.best_model_checkpoint)


HOMES = {
    "lightning": with_lightning,
    "trainer": with_trainer,
    "accelerate": with_accelerate,
    "plain": plain,
    "executor": executor,
    "accelerate alone": accelerate_alone,
}


def as_rank(rank, order):
    os.setsid()
    folder, ranks = Path(order["folder"]), order["ranks"]
    os.dup2(log := os.open(folder / f"log-{rank}", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(log, 2)
    os.chdir(tempfile.mkdtemp(dir=folder))  # every run starts on an empty disk
    tempfile.tempdir = order.pop("temporary")
    os.environ.update(order.pop("variables"))
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    try:
        home, job = HOMES[order.pop("home")], Job(rank=rank, **order)
        home(job)
        job.finish()
    except SystemExit as exit:
        return exit.code
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def launch(order):
    """As torchrun does, it kills all ranks once one has failed."""
    codes, ranks = {}, []
    for rank in range(order["ranks"]):
        if not (pid := os.fork()):
            signal.alarm(60)
            code = as_rank(rank, order)
            sys.stdout.flush()
            os._exit(code)
        ranks.append(pid)
    while len(codes) < len(ranks):
        pid, status = os.wait()
        codes[pid] = os.waitstatus_to_exitcode(status)
        for other in set(ranks) - codes.keys() if codes[pid] not in (0, 75) else ():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(other, signal.SIGKILL)
    return [codes[pid] for pid in ranks]


if __name__ == "__main__":
    torch.optim.Adam([torch.zeros(1)])  # which imports much
    for line in sys.stdin:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            print(json.dumps(launch(json.loads(line) | {"temporary": temporary})), flush=True)
