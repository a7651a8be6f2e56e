"""Checkpoints that another library writes as folders of files, kept in a bucket.

The library works in a local folder, one on each machine. `checkpoint-N/` counts only once its last
file is in the bucket: that one is uploaded after all machines' others, and removed before them.
"""

from __future__ import annotations

import os
import re
import shutil
import socket
from collections.abc import Iterable
from pathlib import Path

from torchbucket import storage
from torchbucket._util.collectives import RankGroup
from torchbucket._util.scratch_folder import scratch_folder
from torchbucket.checkpoint._background import Background
from torchbucket.storage import Selection, StoreConfig, Uri

_NAME = re.compile(r"checkpoint-(\d+)/")


class FileCheckpoints:
    """Every rank must make each call. `local` is this machine's folder, which goes at exit."""

    def __init__(self, uri: Uri, last_file: str, config: StoreConfig | None) -> None:
        self._last_file, self._config = last_file, config
        self.at(uri)
        # The second group is the upload's, whose collectives must not mix with the caller's.
        self.ranks, self._uploading_ranks = RankGroup(), RankGroup()
        own, host = scratch_folder(), socket.gethostname()
        offers = self.ranks.each(lambda: (host, own))
        # Containers may share a name and not their disks.
        self._root = next(
            folder for name, folder in offers if name == host and os.path.isdir(folder)
        )
        self.is_first_here, self.local = self._root == own, os.path.join(self._root, "output")
        os.makedirs(self.local, exist_ok=True)
        self._uploading: Background | None = None
        self._others: list[tuple[str, int]] = []  # with their times, when they were last uploaded

    def at(self, uri: Uri) -> FileCheckpoints:
        """Turn to another place in a bucket, with the same ranks and local folder."""
        self._store, key = storage.connect(uri, self._config)
        self._prefix, self._own_steps = storage.as_folder(key), set[int]()
        self.uri = self._store.uri(self._prefix)
        return self

    def folder(self, step: int) -> str:
        return os.path.join(self.local, f"checkpoint-{step}")

    def steps(self) -> list[int]:
        """The steps of the whole checkpoints, oldest first."""
        self.wait()
        return self.ranks.first(lambda: [s for s, is_whole in self._survey().items() if is_whole])

    def download(self, step: int, exclude: Iterable[str] = ()) -> str:
        self.wait()
        self._own_steps.add(step)
        source, target = f"{self.uri}checkpoint-{step}/", self.folder(step)
        self.ranks.each(lambda: self._copy(source, target, exclude) if self.is_first_here else None)
        return target

    def upload(self, step: int, keep: Iterable[int]) -> None:
        """Upload in the background, and then remove all but `keep`. The folder is free at once."""
        self.ranks.each(self.wait)  # and every rank has written its files
        outbox, kept = os.path.join(self._root, "outbox"), {step, *keep}
        is_own = step in self._own_steps  # then its files have the same weights, and may be mixed
        self._own_steps.add(step)

        def link() -> None:
            if self.is_first_here and os.path.isdir(self.folder(step)):
                shutil.rmtree(outbox, ignore_errors=True)
                shutil.copytree(self.folder(step), outbox, copy_function=os.link)

        def work() -> None:
            ranks, target = self._uploading_ranks, f"{self.uri}checkpoint-{step}/"
            has_files = self.is_first_here and os.path.isdir(outbox)
            ranks.first(lambda: None if is_own else self._remove(step))
            ranks.each(lambda: self._copy(outbox, target, [self._last_file]) if has_files else None)
            ranks.first(lambda: self._copy(os.path.join(outbox, self._last_file), target))
            ranks.first(lambda: self._prune(step, kept))
            if has_files:
                shutil.rmtree(outbox)

        self.ranks.each(link)
        self._uploading = Background(work)

    def prune(self, keep: Iterable[int]) -> None:
        self.wait()
        self.ranks.first(lambda: self._prune(max(self._own_steps, default=-1), set(keep)))

    def upload_others(self) -> None:
        """Upload what the local folder has beside checkpoints. Any one process may call this."""
        tops = [top for top in Path(self.local).iterdir() if not _NAME.match(f"{top.name}/")]
        paths = [path for top in tops for path in (top, *top.rglob("*")) if path.is_file()]
        if (others := [(str(path), path.stat().st_mtime_ns) for path in paths]) != self._others:
            self._copy(self.local, self.uri, ["checkpoint-*/"])
            self._others = others

    def wait(self) -> None:
        if self._uploading:
            self._uploading.wait()

    def _copy(self, source: str, target: str, exclude: Iterable[str] = ()) -> None:
        storage.copy(source, target, exclude=list(exclude), config=self._config, progress=False)

    def _survey(self) -> dict[int, bool]:
        """By step, oldest first, whether the checkpoint is whole."""
        found: dict[int, bool] = {}
        for page in self._store.scan(f"{self._prefix}checkpoint-"):
            for key in page.keys:
                if match := _NAME.match(key, len(self._prefix)):
                    step = int(match[1])
                    found[step] = found.get(step, False) or key[match.end() :] == self._last_file
        return dict(sorted(found.items()))

    def _prune(self, newest: int, keep: set[int]) -> None:
        """Later steps are another run's, or being written, so they are not ours to judge."""
        for step in self._survey():
            if step <= newest and step not in keep:
                self._remove(step)

    def _remove(self, step: int) -> None:
        store, prefix = self._store, f"{self._prefix}checkpoint-{step}/"
        storage.run(store.delete, prefix + self._last_file)
        list(storage.remove_tree(store, prefix, Selection(hidden=True), dry_run=False))
