"""The built-in formats, by the name that a manifest records."""

from __future__ import annotations

from torchbucket._errors import ConfigError, DataError
from torchbucket.data.formats._format import Format
from torchbucket.data.formats._lines import Lines
from torchbucket.data.formats._members import TarMembers, ZipMembers
from torchbucket.data.formats._objects import Objects
from torchbucket.data.formats._parquet import Parquet
from torchbucket.data.formats._tokens import Tokens
from torchbucket.data.manifest._manifest import Manifest

FORMATS = {
    format.name: format
    for format in (Objects(), TarMembers(), ZipMembers(), Lines(), Parquet(), Tokens())
}


def require_format(format: object) -> None:
    name = getattr(format, "name", None)
    if not isinstance(format, Format):
        raise ConfigError(f"expected an instance of a subclass of tb.Format, not {format!r}")
    if not isinstance(name, str) or not name or name in FORMATS:
        raise ConfigError(f"a format needs a `name` other than {list(FORMATS)}, not {name!r}")


def format_of(manifest: Manifest, given: Format | None) -> Format:
    """A manifest only names its format, so opening one never imports code."""
    if given is not None:
        require_format(given)
    format = FORMATS.get(manifest.format) if given is None else given
    if format is None or format.name != manifest.format:
        raise ConfigError(
            f"the manifest of {manifest.root} has the format {manifest.format!r}. Pass format= "
            "only for a format of your own, and then the one with that name"
        )
    if lacking := [name for name in format._columns if name not in manifest.columns]:
        raise DataError(f"the manifest of {manifest.root} is damaged: it lacks {lacking}")
    return format
