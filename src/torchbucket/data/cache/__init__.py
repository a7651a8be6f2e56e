"""A local cache of any map-style dataset."""

from torchbucket.data.cache._dataset import CachedDataset
from torchbucket.data.cache._folder import cache_files, remove_cache, summarise, verify

__all__ = ["CachedDataset", "cache_files", "remove_cache", "summarise", "verify"]
