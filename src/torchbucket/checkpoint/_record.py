"""The record that makes a checkpoint count. Its format is in docs/formats.md."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from zlib_ng import zlib_ng

from torchbucket._errors import DataError
from torchbucket.storage import BLOCK

VERSION = 1
LAST_STEP = 10**12 - 1
RECORD_NAME = re.compile(r"step-(\d{12})\.json")
FOLDER_NAME = re.compile(r"step-(\d{12})-[0-9a-f]{8}")
STATE_FILE = "state.pt"
OWN_FILE = re.compile(r"state\.pt|\.metadata|__\d+_\d+\.distcp")
_FORMAT = "torchbucket.checkpoint"
_LAYOUTS = ("torch-file", "torch-distributed")

Ranking = tuple[str, str]  # a metric, and whether its "min" or "max" is best


class DamageError(DataError):
    """Stored bytes are not what was written. Only this makes `load` try an older checkpoint."""


class FileSum(NamedTuple):
    size: int
    crc32s: bytes  # four bytes, big-endian, for each block


@dataclass(frozen=True)
class Record:
    """One checkpoint's files, checksums and metrics.

    Attributes:
        rankings: Whose best checkpoints are kept. None if the record does not say.
        abandoned: The folders of the checkpoints that a roll-back has left behind.
    """

    step: int
    folder: str
    files: dict[str, FileSum]
    metrics: dict[str, float]
    rankings: tuple[Ranking, ...] | None = ()
    abandoned: tuple[str, ...] = ()

    def encode(self) -> bytes:
        document = {
            "format": _FORMAT,
            "version": VERSION,
            "layout": _LAYOUTS[STATE_FILE not in self.files],
            "step": self.step,
            "folder": self.folder,
            # As text, because JSON has no NaN or infinity.
            "metrics": {name: repr(value) for name, value in self.metrics.items()},
            "rankings": self.rankings,
            "abandoned": self.abandoned,
            "block_size": BLOCK,
            "files": {n: {"size": f.size, "crc32": f.crc32s.hex()} for n, f in self.files.items()},
        }
        return json.dumps({**document, "crc32": _checksum(document)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, step: int, uri: str) -> Record:
        try:
            document = json.loads(data)
            version = document["version"]
            if document["format"] == _FORMAT and isinstance(version, int) and version > VERSION:
                raise DataError(f"{uri} is a checkpoint of version {version}; upgrade torchbucket")
            if document.pop("crc32") != _checksum(document):
                raise ValueError("its checksum does not match")
            if document["block_size"] != BLOCK:  # part of the format, though readers share it
                raise DataError(f"{uri} has another block size; upgrade torchbucket")
            if (layout := document.get("layout", _LAYOUTS[0])) not in _LAYOUTS:
                raise DataError(f"{uri} has the layout {layout!r}; upgrade torchbucket")
            files = {
                name: FileSum(file["size"], bytes.fromhex(file["crc32"]))
                for name, file in document["files"].items()
            }
            if not all(
                type(file.size) is int and 0 <= file.size < 1 << 63 for file in files.values()
            ):
                raise ValueError("a file's size is not a number of bytes")
            folder = FOLDER_NAME.fullmatch(document["folder"])
            if not (folder and int(folder[1]) == step and all(map(OWN_FILE.fullmatch, files))):
                raise ValueError("it names files that are not this step's")
            metrics = {name: float(value) for name, value in document["metrics"].items()}
            rankings = document.get("rankings")
            if rankings is not None:
                rankings = tuple((str(metric), str(mode)) for metric, mode in rankings)
            abandoned = tuple(map(str, document.get("abandoned", ())))
        except DataError:
            raise
        except (
            ValueError,
            OverflowError,
            KeyError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise DamageError(f"the record {uri} is damaged ({error})") from error
        return cls(step, folder[0], files, metrics, rankings, abandoned)


def record_name(step: int) -> str:
    return f"step-{step:012}.json"


def step_of(folder: str) -> int:
    return int(folder.split("-")[1])


def _checksum(document: object) -> str:
    return f"{zlib_ng.crc32(json.dumps(document, sort_keys=True).encode()):08x}"
