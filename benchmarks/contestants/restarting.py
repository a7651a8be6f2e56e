"""From a restart to the first step, at 90% of an epoch of a million lines.

The clock runs from making the dataset, after the imports, to the first training step. The
checkpoint is made by training one step at that position. Each framework's own way is torch's
DataLoader over a stream that reads the files in order, as people do without an index.
"""

import contextlib
import json
import os
import time

import torch
from torch.utils.data import DataLoader, IterableDataset

import torchbucket as tb

LINES, BATCH = 1_000_000, 50
STEP = LINES // BATCH * 9 // 10


class Done(BaseException):
    pass


def parse(line):
    return {"x": torch.tensor([json.loads(line)["n"] / LINES])}


def decode(item):
    return parse(item.read())


class InOrder(IterableDataset):
    def __len__(self):
        return LINES

    def __iter__(self):
        for number in range(4):
            with tb.open(f"s3://bucket/lines/{number}.jsonl", "r") as file:
                yield from map(parse, file)


class Net(torch.nn.Linear):
    def __init__(self, stops):
        super().__init__(1, 1)
        self.stops = stops

    def forward(self, x):
        if self.stops:
            raise Done
        return {"loss": super().forward(x).square().mean()}


def lines():
    index = "s3://bucket/lines.manifest"
    return tb.ObjectDataset.from_lines("s3://bucket/lines", transform=decode, manifest=index)


def loader():
    return tb.Loader(lines(), BATCH, shuffle=True)


def plain(output, is_ours, prepares):
    model = Net(not prepares)
    if not is_ours:  # the batches before the saved step are read and thrown away
        return next(model(**b) for n, b in enumerate(DataLoader(InOrder(), BATCH)) if n >= STEP)
    batches = loader()
    run = tb.Run(output, {"model": model, "loader": batches}, every_steps=1)
    if prepares:
        batches.seek(0, STEP - 1)
    for _ in run.epochs(1):
        for batch in run.batches(batches):
            model(**batch)
            model.stops = True


def with_accelerate(output, is_ours, prepares):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    batches = loader() if is_ours else DataLoader(InOrder(), BATCH)
    model, batches = accelerator.prepare(Net(True), batches)
    if prepares:
        batches.loader.seek(0, STEP)
        return accelerator.save_state(output)
    if not is_ours:
        batches = accelerator.skip_first_batches(batches, STEP)
    elif not output.endswith("fresh"):
        accelerator.load_state(output)
    return model(**next(iter(batches)))


def with_lightning(output, is_ours, prepares):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    from torchbucket.integrations.lightning import CheckpointIO, ExactResume

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(not prepares)

        def on_train_batch_start(self, *_):
            if prepares and is_ours:
                batches.seek(0, STEP)

        def training_step(self, batch):
            loss, self.net.stops = self.net(**batch)["loss"], True
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    batches = loader() if is_ours else StatefulDataLoader(InOrder(), BATCH)
    if prepares and not is_ours:
        state = batches.state_dict() | {"_num_yielded": STEP}
        batches.state_dict = lambda: state
    plugin, saver = CheckpointIO(), ModelCheckpoint(output, every_n_train_steps=1, save_last=True)
    lightning.Trainer(
        plugins=[plugin], callbacks=[saver] + [ExactResume()] * is_ours, logger=False, max_epochs=1,
        enable_progress_bar=False, accelerator="cpu",
    ).fit(Module(), batches, ckpt_path="last")  # fmt: skip


def with_trainer(output, is_ours, prepares):
    import transformers

    from torchbucket.integrations.transformers import Trainer

    class Jump(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            state.global_step, control.should_save, model.stops = STEP, True, True

    model, folder = Net(not prepares), output if is_ours else os.path.abspath("output")
    if not (is_ours or prepares):
        tb.copy(output, folder)
    options = {"num_train_epochs": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    args = transformers.TrainingArguments(folder, per_device_train_batch_size=BATCH, **options)
    trainer = (Trainer if is_ours else transformers.Trainer)(
        model, args, train_dataset=lines() if is_ours else InOrder(), callbacks=[Jump()]
    )
    try:
        trainer.train(resume_from_checkpoint=is_ours or not prepares)
    finally:
        if prepares and not is_ours:
            tb.copy(folder, output)


def executor(output, is_ours, prepares):
    model = Net(not prepares)

    def jump(executor):
        from torchbucket.data import Cursor

        executor._run.feeding.feeds["t"].place(Cursor(0, STEP * BATCH))
        model.stops = True

    task = tb.Task("t", train=lines(), loss=lambda model, batch: model(**batch)["loss"])
    tb.Executor(
        model, [task], optimizer=torch.optim.SGD(model.parameters(), 0.1), output=output,
        batch_size=BATCH, checkpoint_every_steps=1, callbacks=[tb.Callback(jump, every_steps=1)],
    ).train()  # fmt: skip


HOMES = {
    "Plain loop": (plain, []),
    "Accelerate": (with_accelerate, ["accelerate"]),
    "Lightning": (with_lightning, ["lightning", "torchdata.stateful_dataloader"]),
    "Trainer": (with_trainer, ["transformers.trainer"]),
    "Executor": (executor, []),
}


def first_step(home, way, prepares=False):
    """`way` is "fresh", "resumed" or "theirs"."""
    function, modules = HOMES[home]
    for name in ["torch._dynamo", "torchbucket.train", *modules]:
        __import__(name)
    output = f"s3://bucket/runs/{function.__name__}-{way}"
    start, seconds = time.perf_counter(), None

    def stop(self, x, forward=Net.forward):
        nonlocal seconds
        seconds = time.perf_counter() - start
        return forward(self, x)

    Net.forward = stop
    with contextlib.suppress(Done):
        function(output, way != "theirs", prepares)
    return {"seconds": time.perf_counter() - start if prepares else seconds}
