"""Where a job's inputs come from and its output goes: from arguments, variables and flags."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torchbucket._errors import ConfigError
from torchbucket.storage import Uri, is_platform_job, parse_uri

OUTPUT_VARIABLE = "TORCHBUCKET_OUTPUT"  # how `torchbucket run` tells its script
ENCODING_VARIABLE = "TORCHBUCKET_ARCHIVE_ENCODING"  # likewise
AS_OPENI = "as OpenI"  # in place of an encoding: what `zipfile` and `tarfile` make of a name
WORK_FOLDER = "torchbucket-job"
_CHOSEN_FOR = "TORCHBUCKET_CHOSEN_FOR_"  # and a kind: the sources that `run` chose its folder for
_SCRATCH = "/cache"  # ModelArts' large local disk


class Kind(NamedTuple):
    """What the platforms call one of a job's folders. Of several names, the first found counts."""

    name: str
    folder_variables: tuple[str, ...]
    url_variable: str
    flags: tuple[str, ...]
    unpack_variables: tuple[str, ...] = ()


DATASET = Kind(
    "dataset",
    ("LOCAL_DATASET_PATH", "DATASET_PATH"),
    "DATASET_URL",
    ("multi_data_url", "data_url"),
    ("DATASET_NEED_UNZIP", "UNZIP_REQUIRED"),
)
PRETRAINED = Kind(
    "pretrainmodel",
    ("LOCAL_PRETRAIN_MODEL_PATH", "PRETRAIN_MODEL_PATH"),
    "PRETRAIN_MODEL_URL",
    ("pretrain_url", "ckpt_url"),
    ("PRETRAIN_MODEL_NEED_UNZIP",),
)
CODE = Kind("code", ("LOCAL_CODE_PATH",), "CODE_URL", (), ("CODE_NEED_UNZIP",))
OUTPUT = Kind(
    "output",
    ("LOCAL_OUTPUT_PATH", "OUTPUT_PATH"),
    "OUTPUT_URL",
    ("train_url", "result_url", "model_url"),
)


class Source(NamedTuple):
    uri: str
    name: str = ""  # of its own folder, where there may be several


class Place(NamedTuple):
    """Without sources the folder is used as it is. `is_named` is false for a laptop's default."""

    folder: str
    sources: list[Source]
    unpack: bool | None = None
    is_named: bool = True
    kind: Kind | None = None
    encoding: str = "utf-8"  # of the names in archives


def find_place(
    kind: Kind,
    given: Uri | Mapping[str, Uri] | None,
    argv: Sequence[str],
    work: str,
    folder: Uri | None = None,
) -> Place:
    if isinstance(given, Mapping) and kind is not OUTPUT:
        sources = [Source(str(parse_uri(uri)), _name(name)) for name, uri in given.items()]
    elif given is not None:
        sources = [Source(str(parse_uri(given)))]  # type: ignore[arg-type]
    else:
        sources = _from_variables(kind) or _from_flags(kind, argv)
    switch = _variable(*kind.unpack_variables)
    unpack = switch.lower() == "true" if switch else None
    if not folder and len(sources) == 1 and _is_used_in_place(kind, sources[0]):
        return Place(_local(sources[0].uri), [], unpack)
    digest = _digest(sources)
    is_taken = sources and _variable(_CHOSEN_FOR + kind.name) not in ("", digest)
    if named := folder or (not is_taken and _variable(*kind.folder_variables)):
        named = _local(named)
        return Place(named, [s for s in sources if s.uri.rstrip("/") != named], unpack, kind=kind)
    if not sources:
        return Place(_local(kind.name), [], is_named=False)
    # A folder for each URI, so that one run never finds another's data or checkpoints.
    return Place(os.path.join(work, f"{kind.name}-{digest}"), sources, unpack, kind=kind)


def find_code(script: str | None, work: str) -> Place:
    """By default the script's folder, or without a script the working one."""
    place = find_place(CODE, None, [], work)
    folder = os.path.dirname(os.path.abspath(script)) if script else os.getcwd()
    return place if place.is_named else Place(folder, [], is_named=False)


def variables_for(places: Mapping[Kind, Place], is_output_fixed: bool) -> dict[str, str]:
    """Tell a script its folders. One that we chose must not get the script's other sources too."""
    variables: dict[str, str] = {}
    for kind, place in places.items():
        if place.is_named:
            variables |= dict.fromkeys(kind.folder_variables, as_spelt(kind, place.folder))
            if not _variable(*kind.folder_variables) and not (kind is OUTPUT and is_output_fixed):
                variables[_CHOSEN_FOR + kind.name] = _digest(place.sources)
    return variables


def unpack_only_if_told(kinds: Iterable[Kind]) -> None:
    """As OpenI's packages do with its URLs. It goes in the variables, so that children agree."""
    for kind in kinds:
        if _from_variables(kind) and not _variable(*kind.unpack_variables):
            os.environ[kind.unpack_variables[0]] = "false"


def as_spelt(kind: Kind, folder: str) -> str:
    """With the variable's slash at the end, if it has one: scripts join strings to it."""
    given = (os.environ.get(name, "") for name in kind.folder_variables)
    return next((text for text in given if text and os.path.abspath(text) == folder), folder)


def work_folder() -> str:
    has_scratch = is_platform_job() and os.access(_SCRATCH, os.W_OK)
    return os.path.abspath(os.path.join(_SCRATCH if has_scratch else ".", WORK_FOLDER))


def _digest(sources: Sequence[Source]) -> str:
    described = repr([(source.uri.rstrip("/"), source.name) for source in sources])
    return hashlib.sha256(described.encode()).hexdigest()[:8]


def _is_used_in_place(kind: Kind, source: Source) -> bool:
    if source.name or parse_uri(source.uri).scheme != "file":
        return False
    if kind is OUTPUT:
        return source.uri != _variable(OUTPUT_VARIABLE)
    return os.path.isdir(source.uri)


def _local(path: Uri) -> str:
    location = parse_uri(path)
    if location.scheme != "file":
        raise ConfigError(f"{location} must be a local folder")
    return location.key.rstrip("/") or "/"


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _from_variables(kind: Kind) -> list[Source]:
    if kind is OUTPUT and (uri := _variable(OUTPUT_VARIABLE)):
        return [Source(uri)]
    method = _variable("DATA_DOWNLOAD_METHOD").upper()
    if method not in ("", "MOXING", "MOUNT"):
        raise ConfigError(f"DATA_DOWNLOAD_METHOD must be MOXING or MOUNT, not {method!r}")
    if method == "MOXING" or (not method and _variable("MOXING_REQUIRED").lower() == "true"):
        return _sources(kind.url_variable, _variable(kind.url_variable))
    return []


def _from_flags(kind: Kind, argv: Sequence[str]) -> list[Source]:
    values = {}
    for argument, following in zip(argv, [*argv[1:], ""], strict=False):
        if argument.startswith("--"):
            flag, has_value, value = argument[2:].partition("=")
            is_value = not following.startswith("--")
            values[flag.replace("-", "_")] = value if has_value else following * is_value
    if not is_platform_job() and "grampus_code_url" not in values:
        values.pop("model_url", None)  # elsewhere, scripts mean an input by it
    found = (_sources(f"--{flag}", values.get(flag, "")) for flag in kind.flags)
    return next(filter(None, found), [])


def _sources(where: str, text: str) -> list[Source]:
    """One URL, or JSON such as [{"dataset_url": ..., "dataset_name": ...}]."""
    text = text.strip()
    if text[:1] == text[-1:] and text[:1] in "'\"":  # quoted once too often by a launcher
        text = text[1:-1]
    if text.lower() in ("", "none", "null"):
        return []
    try:
        if not text.startswith("["):
            return [Source(_uri(text))]
        sources = []
        for entry in json.loads(text):
            url, name = (
                entry.get(f"dataset_{key}") or entry.get(f"model_{key}") for key in ("url", "name")
            )
            sources.append(Source(_uri(url), _name(name or url.rstrip("/").rpartition("/")[2])))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{where} is neither a URL nor a JSON list of them: {error}") from error
    if len({source.name for source in sources}) < len(sources):
        raise ConfigError(f"{where} has two entries of one name")
    return sources


def _uri(url: str) -> str:
    """To the platforms, s3:// means OBS."""
    is_obs = is_platform_job() or _variable("S3_ENDPOINT")
    return str(parse_uri(re.sub(r"(?i)^s3://", "obs://", url.strip()) if is_obs else url))


def _name(name: str) -> str:
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ConfigError(f"{name!r} cannot be the name of a folder")
    return name
