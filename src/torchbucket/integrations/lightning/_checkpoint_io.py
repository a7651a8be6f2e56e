"""Saving Lightning's checkpoints at any URI, and finding them there."""

from __future__ import annotations

import contextlib
import os
import re
from collections import deque
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from lightning.fabric.plugins import CheckpointIO as _CheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from torchbucket import storage
from torchbucket.checkpoint import Background, Snapshots, load, pieces_for, save
from torchbucket.integrations.fsspec import pending_writes, register
from torchbucket.integrations.lightning._loggers import patch_loggers
from torchbucket.storage import StoreConfig, Uri, is_in_bucket

_MOST_COPIES = 2  # a ModelCheckpoint saves a best and a last one at the same step


class CheckpointIO(_CheckpointIO):
    """A Lightning plug-in that saves and loads checkpoints at any URI.

    Pass it as `Trainer(plugins=[CheckpointIO()])`. A failed save leaves the old file. During `fit`,
    a checkpoint for a bucket is copied and then uploaded in the background, with up to two copies
    in memory. Saves and removals keep their order, and `fit` returns once all are done. A subclass
    saves in the foreground.

    It also lets `ckpt_path="last"` and `"best"` find their checkpoint in a bucket, and lets
    `CSVLogger` and `TensorBoardLogger` write to one. Make it before any `ModelCheckpoint` or logger
    whose folder is in a bucket: those look at it through fsspec, and this registers the schemes
    that no other package serves.

    Args:
        config: How to reach the store. It also becomes the default for torchbucket's fsspec file
            systems. None uses the defaults and the environment.
    """

    def __init__(self, config: StoreConfig | None = None) -> None:
        self._config, self._is_training = config, False
        self._jobs: deque[tuple[Background, Snapshots | None]] = deque()
        self._failures: list[BaseException] = []
        register(config)
        patch_loggers()
        find_checkpoints_in_buckets()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register(self._config)  # in a rank that was spawned
        patch_loggers()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Uri, storage_options: Any = None
    ) -> None:
        """Save a checkpoint as one file of `torch.save`. Lightning calls this.

        Args:
            checkpoint: The state to save.
            path: The file's path or URI.
            storage_options: Must be None. Give the plug-in a `config` instead.

        Raises:
            TypeError: `storage_options` is given.
            StoreError: The file cannot be written, or an earlier upload has failed.
        """
        if storage_options is not None:
            raise TypeError("pass a tb.StoreConfig to CheckpointIO instead of storage_options")
        if not (self._is_training and is_in_bucket(path)):
            return save(checkpoint, path, config=self._config)
        snapshots = None
        while sum(copy is not None for _, copy in self._jobs) >= _MOST_COPIES:
            job, snapshots = self._jobs.popleft()
            job.wait()
        snapshots = snapshots or Snapshots()
        write = partial(self._write, snapshots, snapshots.take(checkpoint), path)
        self._enqueue(write, path, snapshots)

    def load_checkpoint(
        self, path: Uri, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a checkpoint, once all uploads have ended. Lightning calls this.

        Args:
            path: The file's path or URI.
            map_location: Where to put the tensors, as for `torch.load`.
            weights_only: False loads objects of any class, which lets the file run code. True and
                None load only tensors and plain data.

        Returns:
            The saved state.

        Raises:
            NotFoundError: There is no such file.
            DataError: The file is damaged, or holds a type that `weights_only` refuses.
        """
        self.wait()
        state: dict[str, Any] = load(
            path,
            map_location=map_location,
            weights_only=weights_only is not False,
            config=self._config,
        )
        return state

    def remove_checkpoint(self, path: Uri) -> None:
        """Remove a checkpoint, once all earlier saves have succeeded. Lightning calls this.

        Args:
            path: The file's path or URI.
        """
        store, key = storage.connect(path, self._config)
        remove = partial(storage.run, store.delete, key)
        if self._jobs:
            self._enqueue(remove, path, None)
        else:
            remove()

    def wait(self) -> None:
        """Return once every upload and removal in the background has ended.

        Raises:
            StoreError: One has failed. Those after it were not carried out.
        """
        try:
            while self._jobs:
                self._jobs.popleft()[0].wait()
        finally:
            while self._jobs:
                self._jobs.popleft()[0].join()
            self._failures.clear()

    def teardown(self) -> None:
        """Wait as `wait` does. Lightning calls this at the end of `fit`."""
        self._is_training = False
        self.wait()

    def _write(self, snapshots: Snapshots, copy: Any, path: Uri) -> None:
        pieces = pieces_for(copy, os.fspath(path), snapshots.piece_of)
        snapshots.write(*storage.connect(path, self._config), pieces)

    def _enqueue(self, work: Callable[[], None], path: Uri, copy: Snapshots | None) -> None:
        if self._failures:
            self.wait()
        earlier = self._jobs[-1][0] if self._jobs else None

        def in_turn() -> None:
            if earlier:
                earlier.join()
            try:
                if not self._failures:  # or an old checkpoint would go although the new is missing
                    work()
            except BaseException as error:
                self._failures.append(error)
                raise

        job = pending_writes[os.fspath(path)] = Background(in_turn)
        self._jobs.append((job, copy))


def find_checkpoints_in_buckets() -> None:
    """Lightning looks for ckpt_path="last" only on local disk, and has no hook before it does."""
    plain: Any = _CheckpointConnector._parse_ckpt_path
    if getattr(plain, "finds_buckets", False):
        return

    @wraps(plain)
    def parse(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        if ckpt_path in ("last", "best"):
            ckpt_path = _find(connector.trainer, ckpt_path) or ckpt_path
        return plain(connector, state_fn, ckpt_path, *args, **kwargs)

    parse.finds_buckets = True  # type: ignore[attr-defined]
    _CheckpointConnector._parse_ckpt_path = parse  # type: ignore[assignment, method-assign]


def _find(trainer: Any, which: str) -> str | None:
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    if which == "last":
        found = [
            (time, uri)
            for saver in savers
            for time, uri in _files_of(saver, trainer)
            if os.path.basename(uri).startswith(saver.CHECKPOINT_NAME_LAST)
        ]
        return max(reversed(found), key=lambda file: file[0])[1] if found else None
    if not savers or savers[0].best_model_path:
        return None
    # A new process does not know the best one, but the newest checkpoints record it.
    files, states = sorted(_files_of(savers[0], trainer), reverse=True), []
    for _, uri in (file for file in files if file[0] == files[0][0]):
        with contextlib.suppress(KeyError):
            saved = trainer.strategy.checkpoint_io.load_checkpoint(uri)
            states.append((saved["global_step"], saved["callbacks"][savers[0].state_key]))
    return max(states, key=lambda state: state[0])[1]["best_model_path"] if states else None


def _files_of(saver: Any, trainer: Any) -> list[tuple[Any, str]]:
    """The times and URIs of its checkpoints, unless Lightning finds them by itself."""
    # Without a folder of its own, it would look only in the one that a logger makes for this start.
    is_numbered = not saver.dirpath and getattr(trainer.logger, "_version", 0) is None
    folders = [folder := str(saver._ModelCheckpoint__resolve_ckpt_dir(trainer))]
    match = re.fullmatch(r"(.*/version_)(\d+)/checkpoints", folder)
    if (
        is_numbered
        and match
        and any(hasattr(c, "_looks_in_all_versions") for c in trainer.callbacks)
    ):
        folders = [f"{match[1]}{number}/checkpoints" for number in range(int(match[2]) + 1)]
    elif not is_in_bucket(folder):
        return []
    files = get_filesystem(folder)
    uris = [
        os.path.join(each, os.path.basename(name))
        for each in filter(files.exists, folders)
        for name in files.ls(each, detail=False)
    ]
    return [(files.modified(uri), uri) for uri in uris if uri.endswith(saver.FILE_EXTENSION)]
