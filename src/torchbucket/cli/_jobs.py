"""`torchbucket run`."""

from typing import Annotated

import typer

from torchbucket._errors import ConfigError


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="A .py or .sh file, or any program."),
    ],
    data: Annotated[
        str | None, typer.Option(metavar="URI", help="The dataset: a folder, a file or an archive.")
    ] = None,
    pretrained: Annotated[
        str | None,
        typer.Option(metavar="URI", help="The pretrained model, given like the dataset."),
    ] = None,
    output: Annotated[
        str | None, typer.Option(metavar="URI", help="Where the output goes.")
    ] = None,
    output_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder that the script writes to.")
    ] = None,
    restore: Annotated[bool, typer.Option(help="Bring back earlier output.")] = True,
    restore_only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Bring back only these files.")
    ] = None,
    keep_rotated: Annotated[
        bool, typer.Option("--keep-rotated", help="Keep checkpoints that the script has removed.")
    ] = False,
    unpack: Annotated[
        bool | None,
        typer.Option(
            help="Also unpack the archives in a folder, or unpack none.", show_default=False
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The encoding of the names in archives.", show_default="utf-8"
        ),
    ] = None,
    max_expansion: Annotated[float, typer.Option(help="How many times an archive may grow.")] = 100,
    upload_every_s: Annotated[float, typer.Option(help="Seconds between uploads.")] = 30,
    redirect: Annotated[
        bool, typer.Option(help="Answer imports of the replaced packages with torchbucket's.")
    ] = True,
) -> None:
    """Stage a script's inputs, run it, and upload its output meanwhile and afterwards.

    The script finds its folders in DATASET_PATH, PRETRAIN_MODEL_PATH and OUTPUT_PATH. In ARGS,
    {dataset_path}, {pretrain_model_path} and {output_path} stand for them.
    """
    from torchbucket._util.text import require_encoding
    from torchbucket.compat import redirect_variables
    from torchbucket.job import Staging, run_script

    if restore_only and not restore:
        raise ConfigError("give --restore-only or --no-restore, not both")
    code = run_script(
        command,
        data=data,
        pretrained=pretrained,
        output=output,
        output_dir=output_dir,
        restore=restore and (restore_only or True),
        keep_rotated=keep_rotated,
        upload_every_s=upload_every_s,
        staging=Staging(None, unpack, max_expansion, encoding and require_encoding(encoding)),
        more_variables=redirect_variables(redirect=redirect),
    )
    raise typer.Exit(code)
