"""What the two connectors' `lightning` modules have in common."""

from __future__ import annotations

from typing import Any

import torch

from torchbucket import storage
from torchbucket.integrations.lightning import CheckpointIO
from torchbucket.storage import Uri


class LightningCheckpoint(CheckpointIO):
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Uri, storage_options: Any = None
    ) -> None:
        super().save_checkpoint(checkpoint, path)

    def load_checkpoint(
        self, path: Uri, map_location: Any = None, weights_only: bool | None = None
    ) -> Any:
        """With torch's own defaults and errors, which differ between its versions."""
        options = {} if weights_only is None else {"weights_only": weights_only}
        with storage.open(path, config=self._config) as file:
            return torch.load(file, map_location, **options)  # type: ignore[arg-type]
