"""A `CheckpointIO` for Lightning."""

from __future__ import annotations

from typing import Any

from lightning.fabric.plugins import CheckpointIO as _CheckpointIO

from torchbucket import storage
from torchbucket.checkpoint import load, save
from torchbucket.integrations.fsspec import register
from torchbucket.storage import StoreConfig, Uri

__all__ = ["CheckpointIO"]


class CheckpointIO(_CheckpointIO):
    """Saves and loads Lightning's checkpoints at any URI. A failed save leaves the old file.

    Make it before a `ModelCheckpoint` whose `dirpath` is in a bucket: that callback looks at the
    folder through fsspec, and this teaches fsspec the schemes that no other package serves.
    """

    def __init__(self, config: StoreConfig | None = None) -> None:
        self._config = config
        register(config)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Uri, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("pass a tb.StoreConfig to CheckpointIO instead of storage_options")
        save(checkpoint, path, config=self._config)

    def load_checkpoint(
        self, path: Uri, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        state: dict[str, Any] = load(
            path,
            map_location=map_location,
            weights_only=weights_only is not False,
            config=self._config,
        )
        return state

    def remove_checkpoint(self, path: Uri) -> None:
        store, key = storage.connect(path, self._config)
        storage.run(store.delete, key)
