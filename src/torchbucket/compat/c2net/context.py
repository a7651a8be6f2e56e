"""Stands in for `c2net.context` of c2net 0.2.0, with `tb.prepare` underneath."""

from __future__ import annotations

import os
from dataclasses import dataclass

from torchbucket.compat._contexts import prepare_job
from torchbucket.compat.moxing import file as mox_file
from torchbucket.compat.openi.context import upload_output
from torchbucket.job import CODE, DATASET, OUTPUT, PRETRAINED, as_spelt

__all__ = [
    "C2netContext",
    "obs_copy_file",
    "obs_copy_folder",
    "prepare",
    "prepare_code",
    "prepare_dataset",
    "prepare_output_path",
    "prepare_pretrain_model",
    "prepare_tensorboard_path",
    "upload_c2net",
    "upload_folder",
    "upload_output",
]


@dataclass
class C2netContext:
    """Stands in for `C2netContext`: the job's local folders."""

    code_path: str
    dataset_path: str
    pretrain_model_path: str
    output_path: str
    tensorboard_path: str | None


def prepare() -> C2netContext:
    """Bring the job's inputs and earlier output here, and keep uploading its output."""
    job = prepare_job()
    return C2netContext(
        as_spelt(CODE, job.code_path),
        as_spelt(DATASET, job.dataset_path),
        as_spelt(PRETRAINED, job.pretrain_model_path),
        as_spelt(OUTPUT, job.output_path),
        prepare_tensorboard_path(),
    )


def prepare_code() -> str:
    """Call `prepare`, and return the folder with the code."""
    return prepare().code_path


def prepare_dataset() -> str:
    """Call `prepare`, and return the folder with the data."""
    return prepare().dataset_path


def prepare_pretrain_model() -> str:
    """Call `prepare`, and return the folder with the pretrained model."""
    return prepare().pretrain_model_path


def prepare_output_path() -> str:
    """Call `prepare`, and return the folder for the output."""
    return prepare().output_path


def prepare_tensorboard_path() -> str | None:
    """Make and return the folder that `LOCAL_TENSORBOARD_PATH` names, if that is set."""
    if path := os.environ.get("LOCAL_TENSORBOARD_PATH"):
        os.makedirs(path, exist_ok=True)
    return path or None


def obs_copy_file(obs_file_url: str, file_url: str) -> None:
    """Copy a file, from the first argument to the second."""
    mox_file.copy(obs_file_url, file_url)


def obs_copy_folder(folder_dir: str, obs_folder_url: str) -> None:
    """Copy a folder's contents, from the first argument to the second."""
    mox_file.copy_parallel(folder_dir, obs_folder_url)


upload_folder = obs_copy_folder
upload_c2net = upload_output
