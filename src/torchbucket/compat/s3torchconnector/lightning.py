"""s3torchconnector's plug-in for Lightning."""

from __future__ import annotations

from torchbucket.compat._connector_lightning import LightningCheckpoint
from torchbucket.compat.s3torchconnector import S3ClientConfig, _store_config

__all__ = ["S3LightningCheckpoint"]


class S3LightningCheckpoint(LightningCheckpoint):
    """Stands in for `S3LightningCheckpoint`: Lightning's checkpoints in a bucket."""

    def __init__(
        self,
        region: str,
        s3client_config: S3ClientConfig | None = None,
        endpoint: str | None = None,
    ) -> None:
        super().__init__(_store_config(region, endpoint, s3client_config))
