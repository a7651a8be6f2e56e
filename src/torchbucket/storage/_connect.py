"""From a URI to its store."""

from __future__ import annotations

import os
from functools import lru_cache

from torchbucket._errors import ConfigError
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._providers import class_of
from torchbucket.storage._store import Store
from torchbucket.storage._uri import Uri, parse_uri

_DEFAULTS = StoreConfig()


def connect(uri: Uri, config: StoreConfig | None = None) -> tuple[Store, str]:
    """Return the store and the key of `uri`. Nothing is sent yet."""
    if not isinstance(config, StoreConfig | None):
        raise ConfigError(f"config must be a tb.StoreConfig, not {type(config).__name__}")
    scheme, bucket, key = parse_uri(uri)
    environment = 0 if scheme == "file" else hash(frozenset(os.environ.items()))
    return _store(scheme, bucket, config or _DEFAULTS, environment), key


@lru_cache(64)
def _store(scheme: str, bucket: str, config: StoreConfig, environment: int) -> Store:
    # Kept for what it has learnt (keys, region, clock), until a variable that it read may differ.
    store: Store = class_of(scheme, "store")(scheme, bucket, config)
    return store
