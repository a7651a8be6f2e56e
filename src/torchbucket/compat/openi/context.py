"""Stands in for `openi.context` of openi-test 0.8.9, with `tb.prepare` underneath."""

from __future__ import annotations

from dataclasses import dataclass

from torchbucket.compat._contexts import prepare_job, upload
from torchbucket.job import DATASET, OUTPUT, PRETRAINED, as_spelt

__all__ = ["OpeniContext", "prepare", "upload_openi", "upload_output"]


@dataclass
class OpeniContext:
    """Stands in for `OpeniContext`: the job's local folders."""

    dataset_path: str
    pretrain_model_path: str
    output_path: str


def prepare() -> OpeniContext:
    """Bring the job's inputs and earlier output here, and keep uploading its output."""
    job = prepare_job()
    return OpeniContext(
        as_spelt(DATASET, job.dataset_path),
        as_spelt(PRETRAINED, job.pretrain_model_path),
        as_spelt(OUTPUT, job.output_path),
    )


def upload_output() -> str:
    """Upload the output's finished files now, and return its local folder."""
    return as_spelt(OUTPUT, upload().output_path)


upload_openi = upload_output
