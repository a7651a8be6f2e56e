"""bostorchconnector's plug-in for Lightning."""

from __future__ import annotations

from torchbucket.compat._connector_lightning import LightningCheckpoint
from torchbucket.compat.bostorchconnector import BosClientConfig, _store_config

__all__ = ["BosLightningCheckpoint"]


class BosLightningCheckpoint(LightningCheckpoint):
    """Stands in for `BosLightningCheckpoint`: Lightning's checkpoints in a bucket."""

    def __init__(
        self, bos_client_config: BosClientConfig | None = None, endpoint: str | None = None
    ) -> None:
        super().__init__(_store_config(endpoint, bos_client_config))
