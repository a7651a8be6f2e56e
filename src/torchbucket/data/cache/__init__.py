"""A local cache of any map-style dataset."""

from torchbucket.data.cache._dataset import CachedDataset
from torchbucket.data.cache._environment import Environment, open_environment
from torchbucket.data.cache._folder import cache_files, remove_cache, summarise, verify
from torchbucket.data.cache._randomness import content_of
