"""`torchbucket run`: a job's staging and uploading around any script."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from shutil import which

from torchbucket._errors import ConfigError, require_at_least
from torchbucket._util.progress import warn
from torchbucket.job._child import Child
from torchbucket.job._failures import watching_copies
from torchbucket.job._inputs import Staging
from torchbucket.job._places import (
    AS_OPENI,
    CODE,
    DATASET,
    ENCODING_VARIABLE,
    OUTPUT,
    OUTPUT_VARIABLE,
    PRETRAINED,
    find_code,
    find_place,
    unpack_only_if_told,
    variables_for,
    work_folder,
)
from torchbucket.job._prepare import stage
from torchbucket.job._watching import PeriodicUpload

_PLACEHOLDERS = {
    "{dataset_path}": DATASET,
    "{pretrain_model_path}": PRETRAINED,
    "{code_path}": CODE,
    "{output_path}": OUTPUT,
}


def run_script(
    command: Sequence[str],
    *,
    data: str | None,
    pretrained: str | None,
    output: str | None,
    output_dir: str | None,
    restore: bool | Iterable[str],
    keep_rotated: bool,
    upload_every_s: float,
    staging: Staging,
    more_variables: Mapping[str, str],
) -> int:
    """Returns the exit code.

    Input flags among the script's arguments are left to the script, which would fetch them again.
    """
    require_at_least(0.01, upload_every_s=upload_every_s, max_expansion=staging.max_expansion)
    launcher, work = _launcher(command[0]), work_folder()
    given = {DATASET: data, PRETRAINED: pretrained}
    from_openi = [CODE, *(kind for kind, uri in given.items() if uri is None)]
    unpack_only_if_told(from_openi)
    places = {kind: find_place(kind, uri, [], work) for kind, uri in given.items()}
    places[CODE] = find_code(launcher[1] if len(launcher) > 1 else None, work)
    places |= {kind: places[kind]._replace(encoding=AS_OPENI) for kind in from_openi}
    out = find_place(OUTPUT, output, command[1:] if output_dir else [], work, output_dir)
    if output_dir and not out.sources:
        warn(f"{out.folder} is not uploaded anywhere; name a place with --output")
    inputs = [place for place in places.values() if place.is_named]
    uploaded = stage(inputs, out if out.is_named else None, staging, restore, keep_rotated)

    places[OUTPUT], arguments = out, list(command[1:])
    for placeholder, kind in _PLACEHOLDERS.items():
        if any(placeholder in argument for argument in arguments):
            os.makedirs(folder := places[kind].folder, exist_ok=True)
            arguments = [argument.replace(placeholder, folder) for argument in arguments]
    variables = {**os.environ, **more_variables, **variables_for(places, output_dir is not None)}
    if staging.encoding:
        variables[ENCODING_VARIABLE] = staging.encoding
    if uploaded:
        variables |= {OUTPUT_VARIABLE: uploaded.uri, **uploaded.notes.variables(variables)}
    with watching_copies(variables) as failures:
        child = Child([*launcher, *arguments], variables, uploaded)
        if uploaded:
            uploaded.is_in_doubt = child.has_just_left
        uploading = PeriodicUpload(uploaded, upload_every_s) if uploaded else None
        code = child.wait()
        if uploaded:
            uploaded.is_in_doubt = lambda name: False  # the exit code settles it
        has_worked = not uploading or uploading.end(child.torn(code))
    for what, reason in failures.items() if not code else ():
        warn(f"the job has failed, since the script went on after copying {what} failed: {reason}")
    return (128 - code if code < 0 else code) or int(bool(failures) or not has_worked)


def _launcher(script: str) -> list[str]:
    if os.path.isfile(script) and script.endswith((".py", ".sh")):
        return [sys.executable if script.endswith(".py") else "bash", script]
    if program := which(script) or which(script, path=os.path.dirname(sys.executable)):
        return [program]
    raise ConfigError(f"there is no script or program {script!r}")
