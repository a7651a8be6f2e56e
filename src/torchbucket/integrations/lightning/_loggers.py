"""Letting Lightning's CSV and TensorBoard loggers write to a bucket."""

from __future__ import annotations

import contextlib
import os
from functools import cache
from typing import Any

import fsspec
from lightning.fabric.utilities import cloud_io
from lightning.pytorch.loggers import CSVLogger

from torchbucket.storage import bucket_schemes, is_in_bucket


@cache
def patch_loggers() -> None:
    # Lightning wants a folder to exist before it writes there, unless it knows the kind of store.
    plain = cloud_io._is_object_storage
    cloud_io._is_object_storage = lambda fs: fs.protocol in bucket_schemes() or plain(fs)
    # TensorBoard would write s3:// through boto3, with other settings, and upload for each number.
    with contextlib.suppress(ImportError):  # tensorboardX has ways of its own
        from tensorboard.compat.tensorflow_stub.io import gfile

        for scheme in bucket_schemes():
            gfile.register_filesystem(scheme, _WholeFiles(gfile.FSSpecFileSystem()))


def remove_stray_folders(loggers: list[Any]) -> None:
    """A CSVLogger also takes its URI for a path, and makes that folder."""
    for logger in loggers:
        if isinstance(logger, CSVLogger) and is_in_bucket(folder := str(logger.save_dir)):
            with contextlib.suppress(OSError):
                os.removedirs(os.path.normpath(folder))


class _WholeFiles:
    """Without `append`, TensorBoard uploads its file at each flush, and not for each number."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def __getattr__(self, name: str) -> Any:
        if name == "append":
            raise AttributeError(name)
        return getattr(self._files, name)

    def write(self, name: str | bytes, content: Any, binary_mode: bool = False) -> None:
        with fsspec.open(os.fsdecode(name), "wb" if binary_mode else "w") as file:
            file.write(content)
