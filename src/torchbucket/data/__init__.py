"""Manifest, order, datasets and loader."""

from torchbucket.data._dataset import ObjectDataset
from torchbucket.data._item import Item
from torchbucket.data.formats._images import open_image
from torchbucket.data.loading._loader import Loader
from torchbucket.data.loading._read_ahead import prefetch
from torchbucket.data.loading._stream import ObjectStream

__all__ = ["Item", "Loader", "ObjectDataset", "ObjectStream", "open_image", "prefetch"]
