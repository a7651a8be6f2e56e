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
from torchbucket.job._watching import InProcessUpload
from torchbucket.storage import Selection, StoreConfig, Uri, translated

Inputs = Uri | Mapping[str, Uri] | None

_uploads: dict[tuple[int, str, str], InProcessUpload] = {}


@dataclass(frozen=True)
class Job:
    """A job's local folders, as `prepare` returns them.

    Each path is absolute, has no slash at the end, and names a folder that exists.

    Attributes:
        dataset_path: The folder with the data.
        pretrain_model_path: The folder with the pretrained model.
        output_path: The folder to write results to. It is uploaded if the job has an output URI.
        code_path: The folder with the code that OpenI provides, or else the script's own folder.
    """

    dataset_path: str
    pretrain_model_path: str
    output_path: str
    code_path: str

    def upload(self) -> None:
        """Upload the output's finished files now, and wait for that.

        This is optional, since they are also uploaded regularly and when the job ends. A file that
        is still being written waits. If the output has no URI, nothing happens.

        Raises:
            StoreError: Some files could not be uploaded.
        """
        for (pid, folder, _), uploading in _uploads.items():
            if folder == self.output_path and pid == os.getpid():
                uploading.upload()
            elif folder == self.output_path:  # in a forked child
                uploading.output.upload()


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

    A place that is not given comes from OpenI's variables, and then from the script's flags, such
    as `--data_url` and `--train_url`. Failing those, the folders are `./dataset`,
    `./pretrainmodel` and `./output`. A local folder is used where it is. Anything else is brought
    to the folder that OpenI's variables name, or else to one under `./torchbucket-job`, or under
    `/cache/torchbucket-job` on ModelArts and OpenI. One process on each machine does that, and the
    others wait. Each start fetches only what has changed, and removes the files that it once
    brought and that the source no longer has. On those platforms, `s3://` in a variable or a flag
    means OBS.

    The output is uploaded while the job runs, and when it ends, fails or gets SIGTERM. If that last
    upload fails, so does the job. A file that may be half written never replaces its copy: it is
    uploaded as `NAME.unfinished` instead. To tell which files those are, this adds a thread and an
    audit hook, wraps `sys.exit`, and sets `PYTHONPATH` so that child processes do the same.

    Args:
        data: The URI of the dataset: a folder, a file or an archive. A dict of names and URIs
            brings each to a subfolder of that name. None looks at the variables and flags.
        pretrained: The pretrained model, given in the same way as `data`.
        output: The URI of the folder that the output goes to. None looks at the variables and
            flags, and uploads nothing if they name none.
        output_dir: The local folder for the output, if the script needs a certain one. None has
            it chosen as for the inputs.
        restore: Whether to bring back earlier output first, so that the script can resume; or
            shell patterns for the files to bring, such as "*.pt". A file that is open for writing
            already, as a log may be, is not replaced, and its copy is kept as `NAME.earlier-1`.
        keep_rotated: Whether to keep the uploaded copy of a checkpoint that the script has
            removed, after writing a later one whose name differs only in numbers. No other
            file's copy is ever deleted.
        unpack: Which zip and tar archives to unpack. None means one that a URI names, unless
            OpenI's variables say otherwise. True adds those at the top of a folder, and False
            means none.
        encoding: The encoding of the names in archives that are not marked as UTF-8, such as
            "gb18030" from Chinese Windows or "cp437" from Western Windows. It is never guessed.
            None means what `torchbucket run` was given, or else UTF-8.
        max_expansion: An archive may grow to this many times its size when it is unpacked, or to
            1 GiB if that is more.
        upload_every_s: The seconds between uploads of the output, at least 0.01.
        argv: The command-line arguments in which to look for flags; unknown ones are ignored.
            None means the script's own.
        config: How to reach the stores. None uses the defaults and the environment.

    Returns:
        The job's local folders.

    Raises:
        ConfigError: An argument, a variable or a flag is not valid.
        NotFoundError: An input does not exist, or no longer has any files.
        DataError: An archive is damaged, grows too large, has a name that does not fit
            `encoding`, or has a member that leads outside its folder.
        StoreError: An input cannot be fetched, or the output cannot be written.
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
        if key not in _uploads:
            _uploads[key] = InProcessUpload(started, upload_every_s)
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
