"""Which file in a folder is a dataset's cache.

The file is named after the code that makes the samples, and records the state of the files that
this code reads by itself (`Source.state`). If they have another state, that is part of the name.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import lmdb

from torchbucket._util.digest import short_digest
from torchbucket._util.seeds import generators_restored
from torchbucket.data.cache._database import SOURCE_STATE, Database
from torchbucket.data.cache._folder import cache_path
from torchbucket.data.cache._randomness import content_of, generator_states
from torchbucket.data.cache._sources import Source


def choose_file(folder: str, sources: Sequence[Source], version: object, frozen: bool) -> Database:
    """`frozen` says that the user wants random samples kept."""
    recipes = sorted({source.recipe for source in sources})
    state = short_digest(sorted({source.state for source in sources}), frozen)
    other_path = cache_path(folder, short_digest(version, recipes, state).hex())
    if os.path.exists(other_path):
        return Database(other_path)
    database = Database(cache_path(folder, short_digest(version, recipes).hex()))
    recorded = database.get(SOURCE_STATE)
    if recorded is None and _is_sound(database, sources, frozen):
        if database.is_writable:
            with contextlib.suppress(lmdb.Error):  # a full disk, which the first write reports
                database.write({SOURCE_STATE: state})
        return database
    return database if recorded == state else Database(other_path)


def _is_sound(database: Database, sources: Sequence[Source], frozen: bool) -> bool:
    """Whether a file that records no state, as those of version 0.1 do, can be served."""
    if not (views := database.views()):
        return True
    if max(source.modified_at for source in sources) > max(view.used_at for view in views):
        return False
    return frozen or not any(map(_is_random, sources))


def _is_random(source: Source) -> bool:
    """This costs two reads from the source, so it is tried only where the code gives a reason."""
    if not (source.may_be_random and len(source.leaf)):
        return False
    with generators_restored():
        before = generator_states(source.generators)
        with contextlib.suppress(Exception):  # a bad sample is reported when its turn comes
            if content_of(source.leaf[0]) != content_of(source.leaf[0]):
                return True
        return generator_states(source.generators) != before
