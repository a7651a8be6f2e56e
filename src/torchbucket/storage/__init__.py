"""Bytes at a URI. Nothing here imports torch."""

from torchbucket.storage._budget import PrefetchWindow
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage._connect import connect
from torchbucket.storage._store import ObjectInfo, Page, Store
from torchbucket.storage._uri import Location, Uri, as_folder, parse_uri
from torchbucket.storage.copying._copy import CopyResult, copy
from torchbucket.storage.http._futures import Future, run, run_all
from torchbucket.storage.http._messages import Op
from torchbucket.storage.io._open import open
from torchbucket.storage.io._reader import BLOCK, Reader
from torchbucket.storage.io._spans import Span, read_spans
from torchbucket.storage.io._writer import Writer

__all__ = [
    "BLOCK",
    "CopyResult",
    "Credentials",
    "Future",
    "Location",
    "ObjectInfo",
    "Op",
    "Page",
    "PrefetchWindow",
    "Reader",
    "Span",
    "Store",
    "StoreConfig",
    "Uri",
    "Writer",
    "as_folder",
    "connect",
    "copy",
    "open",
    "parse_uri",
    "read_spans",
    "run",
    "run_all",
]
