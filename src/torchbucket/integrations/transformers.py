"""Hugging Face's `Trainer` with data from a bucket and checkpoints to one."""

from __future__ import annotations

import atexit
import copy
import json
import os
import re
import shutil
import tempfile
import warnings
from typing import Any
from unittest import mock

import transformers
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from torchbucket import storage
from torchbucket._errors import DataError, NotFoundError
from torchbucket._util.collectives import RankGroup
from torchbucket._util.preemption import Preemption, exit_once_saved
from torchbucket._util.progress import say
from torchbucket._util.scratch_folder import scratch_folder
from torchbucket._util.seeds import derive, seed_all_devices
from torchbucket.checkpoint import FileCheckpoints
from torchbucket.data import Loader, with_length
from torchbucket.integrations.accelerate import PreparedLoader
from torchbucket.storage import StoreConfig, Uri, is_in_bucket

__all__ = ["Trainer", "TrainerMixin", "from_pretrained"]

_VERSION = 1
_OWN_FILE, _LAST_FILE = "torchbucket.json", "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)/?$")
_ONLY_FOR_TRAINING = ["*optimizer*", "*scheduler.pt", "*rng_state*", "*global_step*/"]
_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.onnx", "*.h5", "*.msgpack"]


def from_pretrained(
    kind: Any, uri: Uri, *, config: StoreConfig | None = None, **options: Any
) -> Any:
    """Call `kind.from_pretrained` for a folder at any URI, such as a checkpoint's.

    The folder is downloaded to a temporary one, which is removed at exit. Checkpoints inside it and
    an optimizer's state are left out, and so are the weights if `kind` is a tokenizer, a processor,
    a feature extractor or a config.

    Args:
        kind: A class such as `AutoModel` or `AutoTokenizer`.
        uri: The folder.
        config: How to reach the store: a `tb.StoreConfig`, and not the model's config. None uses
            the defaults and the environment.
        **options: Further arguments for `kind.from_pretrained`.

    Returns:
        What `kind.from_pretrained` returns.

    Raises:
        NotFoundError: There is no such folder.
        StoreError: The folder cannot be downloaded.
    """
    is_small = re.search("Tokenizer|Processor|Extractor|Config", kind.__name__)
    exclude = ["*checkpoint-*/", *_ONLY_FOR_TRAINING, *(_WEIGHTS if is_small else ())]
    return kind.from_pretrained(_downloaded(uri, config, exclude), **options)


class _PaddingUnlessPacked(transformers.DataCollatorWithPadding):
    """Padding adds an attention mask, with which a packed document sees the ones before it."""

    def __call__(self, features: list[dict[str, Any]]) -> dict[str, Any]:
        has_positions = "position_ids" in features[0] and "attention_mask" not in features[0]
        if has_positions and len({len(each["input_ids"]) for each in features}) == 1:
            return transformers.default_data_collator(features)
        return super().__call__(features)


class TrainerMixin:
    """Lets a Hugging Face `Trainer` save to a bucket, and resume at the right sample.

    Put it before a subclass of theirs, as in `class Mine(TrainerMixin, Seq2SeqTrainer)`. The
    `output_dir` of the training arguments may then be a URI in a bucket. `trainer.args.output_dir`
    is a temporary folder in its place, which needs room for two checkpoints, and what you write
    there is uploaded too. Checkpoints have the usual files, and are uploaded in the background.
    `save_total_limit` and `load_best_model_at_end` work as on a disk.

    Each step's random numbers are seeded. After SIGTERM or Ctrl-C, all ranks save at one step and
    exit with status 75.

    Args:
        *args: The arguments of `transformers.Trainer`, or of the subclass.
        store_config: How to reach the stores of the output and of checkpoints. None uses the
            defaults and the environment.
        **kwargs: The keyword arguments of `transformers.Trainer`, or of the subclass.
    """

    args: Any
    state: Any
    control: Any
    accelerator: Any
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any

    def __init__(self, *args: Any, store_config: StoreConfig | None = None, **kwargs: Any) -> None:
        self._store_config, self._preemption = store_config, Preemption()
        self._bucket: FileCheckpoints | None = None
        self._loader: PreparedLoader | None = None
        self._ranks: RankGroup | None = None
        self._resumed: dict[str, Any] | None = None
        self._seeded_step = self._saved_step = self._checked_step = -1
        given = {name: self._with_local_output(value) for name, value in kwargs.items()}
        args = tuple(map(self._with_local_output, args))
        settings = next(filter(_are_arguments, (*args, *given.values())), None)
        is_in_steps = getattr(settings, "max_steps", 0) > 0
        if "train_dataset" in given:
            given["train_dataset"] = with_length(given["train_dataset"], is_exact=not is_in_steps)
        self._plain.__init__(*args, **given)
        self.train_dataset = with_length(self.train_dataset, is_exact=not is_in_steps)
        self.eval_dataset = _counted(self.eval_dataset)
        was_chosen = any(value is self.data_collator for value in (*args, *given.values()))
        if type(self.data_collator) is transformers.DataCollatorWithPadding and not was_chosen:
            self.data_collator = _PaddingUnlessPacked(self.data_collator.tokenizer)

    @property
    def _plain(self) -> Any:
        return super()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train, as `transformers.Trainer.train` does.

        If the number of ranks has changed since the checkpoint, `gradient_accumulation_steps` is
        changed so that a step keeps its samples.

        Args:
            resume_from_checkpoint: True goes on from the newest whole checkpoint in `output_dir`,
                or starts afresh if there is none. A path or URI names a checkpoint's folder. None
                and False start afresh.
            *args: Further arguments for the base class's `train`.
            **kwargs: Further keyword arguments for it.

        Returns:
            What the base class's `train` returns.

        Raises:
            NotFoundError: The named checkpoint is not in the bucket, or is not whole.
            DataError: The checkpoint was saved with other data, or no accumulation gives a step
                the number of samples that it had.
            StoreError: A checkpoint cannot be uploaded or downloaded.
        """
        self._ranks = self._bucket.ranks if self._bucket else self._ranks or RankGroup()
        folder = self._find_checkpoint(resume_from_checkpoint)
        self._resumed = folder and self._read_own_file(folder)
        if folder and resume_from_checkpoint is True:
            place = self._bucket.uri if self._bucket else self.args.output_dir
            say(f"Resuming from {os.path.basename(folder)} in {place}")
        self._seeded_step = self._saved_step = self._checked_step = -1
        # The Trainer calls this function by its name, and only its latest versions have a hook.
        skipping = mock.patch("transformers.trainer.skip_first_batches", self._skip)
        with self._preemption, skipping:
            result = self._plain.train(folder, *args, **kwargs)
            if self._bucket:
                self._bucket.prune(self._local_steps())
                self._upload_others()
                if best := self.state.best_model_checkpoint:
                    self.state.best_model_checkpoint = self._bucket.uri + os.path.basename(best)
        return result

    def get_train_dataloader(self) -> Any:
        """Make the loader for training.

        Returns:
            A prepared `tb.Loader`, which resumes without reading what it skips. Grouping by
                length, an iterable dataset that is not torchbucket's, or a subclass's own sampler
                or loader keeps the base class's loader instead.
        """
        if not self.args.auto_find_batch_size:  # Trainers of version 4 take the checkpoint's
            self._train_batch_size = self.args.train_batch_size
        theirs = self._plain.get_train_dataloader()
        self._loader = theirs if isinstance(theirs, PreparedLoader) else self._loader_for(theirs)
        if self._loader and self._resumed and self._resumed["loader"]:
            self._loader.loader.load_state_dict(self._resumed["loader"])  # which checks the data
            self._loader.loader.seek(self._resumed["loader"]["epoch"], 0)
        return self._loader or theirs

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Seed the step's random numbers, and call the base class's `training_step`."""
        if self._seeded_step != (step := self.state.global_step):
            seed_all_devices(derive(self.args.seed, step, self.args.process_index))
            self._seeded_step = step
        return self._plain.training_step(*args, **kwargs)

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Save the model, so that `from_pretrained` can load it.

        Args:
            output_dir: The folder's path or URI. None means the output of the training arguments.
            *args: Further arguments for the base class's `save_model`.
            **kwargs: Further keyword arguments for it.

        Raises:
            StoreError: The files cannot be uploaded.
        """
        if not is_in_bucket(output_dir):
            self._plain.save_model(output_dir, *args, **kwargs)
            return self._upload_others() if output_dir in (None, self.args.output_dir) else None
        with tempfile.TemporaryDirectory(prefix="torchbucket-") as folder:
            self._plain.save_model(folder, *args, **kwargs)
            if os.listdir(folder):
                storage.copy(folder, output_dir, config=self._store_config)

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        """Call the base class's `save_metrics`, and upload the files that it writes."""
        self._plain.save_metrics(*args, **kwargs)
        self._upload_others()

    def save_state(self) -> None:
        """Call the base class's `save_state`, and upload the file that it writes."""
        self._plain.save_state()
        self._upload_others()

    def _with_local_output(self, args: Any) -> Any:
        """Training arguments with a URI become a copy that has a local folder in its place."""
        if not _are_arguments(args) or not is_in_bucket(args.output_dir):
            return args
        uri, args = str(args.output_dir), copy.copy(args)
        self._bucket = bucket = FileCheckpoints(uri, _LAST_FILE, self._store_config)
        args.output_dir = bucket.local
        if str(getattr(args, "logging_dir", None)).startswith(uri):
            args.logging_dir = os.path.join(bucket.local, args.logging_dir[len(uri) :].lstrip("/"))
        atexit.register(self._upload_others_at_exit, bucket, args.should_save, os.getpid())
        return args

    @staticmethod
    def _upload_others_at_exit(bucket: FileCheckpoints, should_save: bool, pid: int) -> None:
        """Scripts also write to `trainer.args.output_dir` by themselves."""
        if should_save and pid == os.getpid():
            bucket.upload_others()

    def _upload_others(self) -> None:
        if self._bucket and self.args.should_save:
            self._bucket.upload_others()

    def _loader_for(self, theirs: Any) -> PreparedLoader | None:
        base: Any = transformers.Trainer
        is_usual = all(
            getattr(self._plain, name).__func__ is getattr(base, name)
            for name in ("get_train_dataloader", "_get_train_sampler")
        )
        if not is_usual or isinstance(theirs.dataset, IterableDataset):
            return None
        sampler = type(self._plain._get_train_sampler())
        if sampler not in (RandomSampler, SequentialSampler):
            return None
        args = self.args
        loader = Loader(
            theirs.dataset,
            global_batch_size=theirs.total_batch_size,
            shuffle=sampler is RandomSampler,
            seed=args.seed if args.data_seed is None else args.data_seed,
            tail="drop" if args.dataloader_drop_last else "pad",
            num_workers=args.dataloader_num_workers,
            collate_fn=theirs.collate_fn,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=theirs.multiprocessing_context,
        )
        return self.accelerator.prepare(loader)  # type: ignore[no-any-return]

    def _skip(self, loader: Any, count: int = 0) -> Any:
        # The Trainer would take one step more if it has reached max_steps already.
        is_finished = self.state.global_step >= self.state.max_steps
        return self.accelerator.skip_first_batches(
            loader, len(loader) if is_finished and self._loader else count
        )

    def _find_checkpoint(self, wanted: Any) -> Any:
        """A local folder with the checkpoint to go on from, or None."""
        bucket = self._bucket
        steps = bucket.steps() if bucket else self._local_steps(only_whole=True)
        for step in steps if bucket and bucket.is_first_here else ():
            self._empty(step)  # the Trainer decides from its folders which ones to keep
        if wanted is True:
            if not steps:
                return None
            if not bucket:
                return os.path.join(self.args.output_dir, f"checkpoint-{steps[-1]}")
            step = steps[-1]
        elif not is_in_bucket(wanted):
            return wanted or None
        elif not (bucket and str(wanted).startswith(bucket.uri)):
            return _downloaded(wanted, self._store_config)
        else:
            named = _CHECKPOINT.match(wanted, len(bucket.uri))
            if not named and _CHECKPOINT.search(wanted):  # of another run, in a folder inside ours
                return _downloaded(wanted, self._store_config)
            if not (named and (step := int(named[1])) in steps):
                raise NotFoundError(f"{wanted} is no whole checkpoint; there are the steps {steps}")
        folder = bucket.download(step)
        bucket.ranks.each(lambda: self._point_at_best(folder) if bucket.is_first_here else None)
        return folder

    def _point_at_best(self, folder: str) -> None:
        """The state names the best checkpoint by its folder on the machine that saved it."""
        with storage.open(path := os.path.join(folder, _LAST_FILE), "r") as file:
            state = json.load(file)
        if best := state.get("best_model_checkpoint"):
            state["best_model_checkpoint"] = os.path.join(
                self.args.output_dir, os.path.basename(best)
            )
            with storage.open(path, "w") as file:
                json.dump(state, file)

    def _read_own_file(self, folder: str) -> dict[str, Any] | None:
        """Also keeps the number of samples in a step, if that of the ranks has changed."""
        try:
            with storage.open(os.path.join(folder, _OWN_FILE), "r") as file:
                saved: dict[str, Any] = json.load(file)
        except NotFoundError:
            warnings.warn(
                f"{folder} is from another Trainer, whose order of samples differs. In the rest of "
                "this epoch some samples come twice, and others not at all",
                stacklevel=3,
            )
            return None
        if saved["version"] != _VERSION:
            raise DataError(f"{folder} has version {saved['version']}; upgrade torchbucket")
        if (then := saved["samples_a_step"]) != (now := self._samples_a_step()):
            count, rest = divmod(then * self.args.gradient_accumulation_steps, now)
            if rest:
                raise DataError(
                    f"a step had {then} samples when {folder} was saved, and has {now} now. "
                    f"Choose a per_device_train_batch_size which, times the ranks, divides {then}"
                )
            say(f"Accumulating {count} batches, so that a step still has {then} samples")
            self.args.gradient_accumulation_steps = count
            self._plain.create_accelerator_and_postprocess()
        stopping = transformers.EarlyStoppingCallback
        if any(isinstance(each, stopping) for each in self.callback_handler.callbacks):  # type: ignore[attr-defined]
            self.args.restore_callback_states_from_checkpoint = True
        return saved

    def _samples_a_step(self) -> int:
        args = self.args
        return int(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        step = self._saved_step = self.state.global_step
        if self._bucket:
            self._bucket.ranks.each(self._bucket.wait)
            for earlier in self._local_steps() if self._bucket.is_first_here else ():
                self._empty(earlier)
            self._bucket.ranks.each(lambda: None)
        own = {"version": _VERSION, "samples_a_step": self._samples_a_step()}
        own["loader"] = self._loader.state_dict() if self._loader else None  # type: ignore[assignment]
        if self.args.should_save:
            folder = os.path.join(self._plain._get_output_dir(trial), f"checkpoint-{step}")
            with storage.open(os.path.join(folder, _OWN_FILE), "w") as file:
                json.dump(own, file)
        self._plain._save_checkpoint(model, trial, *args, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        """It is called after each step, and again at the end of each epoch."""
        step, saved_before = self.state.global_step, self._saved_step
        self._saved_step = -1
        self._plain._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        awaits_epoch_end = self._checked_step != step and float(self.state.epoch).is_integer()
        self._checked_step = step
        assert self._ranks
        should_stop = not (awaits_epoch_end or self.control.should_training_stop) and (
            self._preemption.is_agreed(self._ranks)
        )
        if should_stop and (self._saved_step != step or self.args.save_only_model):
            with mock.patch.object(self.args, "save_only_model", False):
                self._save_checkpoint(model, trial)
        # Only now, since callbacks add files of their own to a checkpoint.
        if self._bucket and self._saved_step == step:
            self._bucket.upload(step, keep=self._local_steps())
            self._upload_others()
        self._saved_step = max(saved_before, self._saved_step)
        if should_stop:
            exit_once_saved(step, self._bucket.wait if self._bucket else lambda: None, self._ranks)

    def _load_rng_state(self, *args: Any, **kwargs: Any) -> None:
        if not self._loader:  # with ours, each step and each sample has a seed of its own
            self._plain._load_rng_state(*args, **kwargs)

    def _load_best_model(self) -> None:
        if self._bucket and (named := _CHECKPOINT.search(self.state.best_model_checkpoint)):
            is_sharded = self.is_deepspeed_enabled  # type: ignore[attr-defined]
            self._bucket.download(int(named[1]), () if is_sharded else _ONLY_FOR_TRAINING)
        self._plain._load_best_model()

    def _local_steps(self, *, only_whole: bool = False) -> list[int]:
        folder = self.args.output_dir
        names = os.listdir(folder) if os.path.isdir(folder) else []
        return sorted(
            int(match[1])
            for match in map(_CHECKPOINT.match, names)
            if match and (not only_whole or _is_json(os.path.join(folder, match[0], _LAST_FILE)))
        )

    def _empty(self, step: int) -> None:
        """Leave a folder that stands for the checkpoint in the bucket, as old as its step."""
        shutil.rmtree(folder := os.path.join(self.args.output_dir, f"checkpoint-{step}"), True)
        os.mkdir(folder)
        os.utime(folder, (2 * step, 2 * step))


class Trainer(TrainerMixin, transformers.Trainer):
    """Hugging Face's `Trainer`, with an `output_dir` that may be a URI in a bucket.

    It is `transformers.Trainer` with `TrainerMixin`, which describes what changes.

    Args:
        *args: The arguments of `transformers.Trainer`.
        store_config: How to reach the stores of the output and of checkpoints. None uses the
            defaults and the environment.
        **kwargs: The keyword arguments of `transformers.Trainer`.
    """


def _downloaded(uri: Uri, config: StoreConfig | None, exclude: list[str] | None = None) -> str:
    """A temporary copy of a folder. It stays until exit, since a tokenizer may read it again."""
    folder = scratch_folder()
    storage.copy(storage.as_folder(os.fspath(uri)), folder, exclude=exclude, config=config)
    return folder


def _are_arguments(value: object) -> bool:
    return isinstance(value, transformers.TrainingArguments)


def _counted(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _counted(each) for name, each in data.items()}
    return with_length(data, is_exact=True)


def _is_json(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return bool(json.load(file))
    except (OSError, ValueError):
        return False
