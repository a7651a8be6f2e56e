"""`tb.prepare`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torchbucket._errors import require_at_least
from torchbucket._util.text import require_encoding
from torchbucket.job._inputs import Staging
from torchbucket.job._output import Output
from torchbucket.job._places import (
    AS_OPENI,
    DATASET,
    ENCODING_VARIABLE,
    OUTPUT,
    PRETRAINED,
    Place,
    find_code,
    find_place,
    work_folder,
)
from torchbucket.job._watching import OwnWatch
from torchbucket.storage import Selection, StoreConfig, Uri, translated

Inputs = Uri | Mapping[str, Uri] | None

_watches: dict[tuple[int, str, str], OwnWatch] = {}


@dataclass(frozen=True)
class Job:
    """Made by `prepare`. The paths are folders that exist, without a slash at the end."""

    dataset_path: str
    pretrain_model_path: str
    output_path: str
    code_path: str

    def upload(self) -> None:
        """Upload the output's finished files now, and wait for that."""
        for (pid, folder, _), watch in _watches.items():
            if folder == self.output_path:
                watch.upload() if pid == os.getpid() else watch.output.upload()


def prepare(
    *,
    data: Inputs = None,
    pretrained: Inputs = None,
    output: Uri | None = None,
    output_dir: Uri | None = None,
    restore: bool | str | Iterable[str] = True,
    keep_rotated: bool = False,
    unpack: bool | None = None,
    encoding: str | None = None,
    max_expansion: float = 100,
    upload_every_s: float = 30,
    argv: Sequence[str] | None = None,
    config: StoreConfig | None = None,
) -> Job:
    """Bring a job's inputs and earlier output to this machine, and keep uploading its output.

    What is not given comes from OpenI's variables, then from flags such as --data_url and
    --train_url. Failing those, the folders are ./dataset, ./pretrainmodel and ./output.

    Args:
        data: A folder, a file or an archive; or several by the names of their subfolders.
        output: Where the output goes.
        output_dir: The local folder for it, if the script needs a certain one.
        restore: Whether to bring back earlier output, or patterns for the files to bring.
        keep_rotated: Leave checkpoints in the bucket that the script has replaced by later ones.
        unpack: By default an archive that a URI names is unpacked. With True, so are those at the
            top of a folder.
        encoding: That of the names in archives which are not marked as UTF-8, such as "gb18030".
            By default UTF-8, or what `torchbucket run` was given.
        max_expansion: An archive may grow to this many times its size, or to 1 GiB.
        argv: The flags to look at; by default the script's own.
    """
    require_at_least(0.01, upload_every_s=upload_every_s, max_expansion=max_expansion)
    encoding = os.environ.get(ENCODING_VARIABLE) if encoding is None else encoding
    if encoding is not None and encoding != AS_OPENI:
        encoding = require_encoding(encoding)
    argv, work = sys.argv[1:] if argv is None else argv, work_folder()
    inputs = [find_place(DATASET, data, argv, work), find_place(PRETRAINED, pretrained, argv, work)]
    code = find_code(getattr(sys.modules.get("__main__"), "__file__", None), work)
    out = find_place(OUTPUT, output, argv, work, output_dir)
    staging = Staging(config, unpack, max_expansion, encoding)
    # The script's own folder is no input: `unpack=True` must not open the archives in it.
    places = [*inputs, code] if code.is_named else inputs
    if started := stage(places, out, staging, restore, keep_rotated):
        key = os.getpid(), started.folder, started.uri
        if key not in _watches:
            _watches[key] = OwnWatch(started, upload_every_s)
    return Job(inputs[0].folder, inputs[1].folder, out.folder, code.folder)


def stage(
    inputs: Sequence[Place],
    out: Place | None,
    staging: Staging,
    restore: bool | str | Iterable[str],
    keep_rotated: bool,
) -> Output | None:
    """Returns the output, unless its folder is where it stays."""
    chosen = Selection(None if restore is True else restore, hidden=True) if restore else None
    output = None
    try:
        if out:
            os.makedirs(out.folder, exist_ok=True)
        if out and out.sources:
            output = Output(
                out.folder, out.sources[0].uri, staging.config, keep_rotated=keep_rotated
            )
            output.start(chosen)
        for place in inputs:
            staging.stage(place)
    except OSError as error:
        raise translated(error, error.filename) from error.__cause__
    return output
