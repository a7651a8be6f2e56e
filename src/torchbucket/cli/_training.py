"""The Executor's verbs as commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import torchbucket as tb
from torchbucket._util.progress import say
from torchbucket._util.ranks import find_ranks
from torchbucket.cli._common import show

if TYPE_CHECKING:
    from torchbucket.cli._targets import Target

Config = Annotated[str, typer.Argument(help="A TOML file, or the output of a run.")]
Model = Annotated[str, typer.Argument(help="A TOML file, a run's output or a deployed model.")]
Trust = Annotated[
    bool, typer.Option("--trust", help="Let a run or a model import the code that it names.")
]
Onnx = Annotated[bool, typer.Option("--onnx", help="Run the deployed model.onnx.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a key, as in optimizer.lr=0.01. KEY= unsets it.",
    ),
]
Allowed = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Use the checkpoints although this has changed."),
]
Encoding = Annotated[
    str | None, typer.Option(help="The encoding of the data's text files, such as gb18030.")
]
TaskName = Annotated[str | None, typer.Option(help="The name of the one task to use.")]
Checkpoint = Annotated[str, typer.Option(help="Which checkpoint to use: best, last or a step.")]

_TEXT_SHOWN = 80
_SOME_FAILED = 3


def demo(
    folder: Annotated[Path, typer.Option(help="The folder for the config and the model.")] = Path(
        "torchbucket-demo"
    ),
) -> None:
    """Train on Fashion-MNIST through a bucket on this machine. It needs no account."""
    from torchbucket.cli._demo import run_demo

    run_demo(folder)


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1.")] = 9000,
) -> None:
    """Serve a practice bucket with some of Fashion-MNIST on this machine, until Ctrl-C."""
    from torchbucket.cli._demo import serve_sample

    serve_sample(port)


def schema() -> None:
    """Print the JSON schema of config files, with which an editor completes and checks keys."""
    from torchbucket.recipes import config_schema

    print(json.dumps(config_schema(), indent=1))


def train(
    config: Config,
    overrides: Overrides = None,
    allow_change: Allowed = None,
    encoding: Encoding = None,
    trust: Trust = False,
) -> None:
    """Train, going on from the newest checkpoint. Exits with 75 if stopped and saved."""
    _target(config, overrides, allow_change, encoding, trust).project().executor.train()


def evaluate(
    model: Model,
    data: Annotated[
        list[str] | None, typer.Argument(help="New labelled data, for a run or a deployed model.")
    ] = None,
    split: Annotated[str, typer.Option(help="The split to score: train, valid or test.")] = "valid",
    task: TaskName = None,
    checkpoint: Checkpoint = "best",
    overrides: Overrides = None,
    allow_change: Allowed = None,
    encoding: Encoding = None,
    trust: Trust = False,
    onnx: Onnx = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with the confusion matrix.")
    ] = False,
) -> None:
    """Score a checkpoint or a deployed model, and print each score on a line."""
    from torchbucket._util.scores import headline
    from torchbucket.train import say_confusions, to_json

    target = _target(model, overrides, allow_change, encoding, trust)
    if target.is_config and (data or onnx):
        raise tb.ConfigError(
            "new data and --onnx go with a run's output or a deployed model. With a config, write "
            "--set tasks.NAME.test=URI --split test"
        )
    if data and split != "valid":
        raise tb.ConfigError("give either new data or --split")
    if data:
        if find_ranks().rank:  # a loaded model works in one process
            return
        scored = target.score_data(data, task, checkpoint, onnx)
    elif onnx or not (target.is_config or target.is_run):
        target.model(checkpoint)  # which tells if it is no model either
        raise tb.ConfigError(f"say which labelled data to score: torchbucket eval {model} DATA")
    else:
        scored = target.score_split(split, task, checkpoint)
    if find_ranks().rank:
        return
    if as_json:
        return print(to_json(vars(scored), 1))
    for name, value in (headline(scored.scores) | scored.scores).items():
        show(f"{name}: {value:.6g}")
    say_confusions(scored.confusion, scored.scores)


def predict(
    model: Model,
    inputs: Annotated[str, typer.Argument(help="A folder, a file or a pattern.")],
    output: Annotated[
        str, typer.Argument(help="A .jsonl, .csv or .conllu file. Any other is tab-separated.")
    ],
    task: Annotated[
        str | None, typer.Option(help='One task by name, or "all" of a language model.')
    ] = None,
    checkpoint: Checkpoint = "best",
    overrides: Overrides = None,
    allow_change: Allowed = None,
    trust: Trust = False,
    encoding: Annotated[
        str | None,
        typer.Option(help="The encoding of text inputs. [default: the config's, or utf-8]"),
    ] = None,
    dictionary: Annotated[
        str | None, typer.Option(help="A file of words to keep whole, one on each line.")
    ] = None,
    onnx: Onnx = False,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Give this many classes for a picture.")
    ] = None,
) -> None:
    """Write a prediction for each input, in their order. Exits with 3 if some pictures failed."""
    from torchbucket.cli._targets import which_of
    from torchbucket.storage import parse_uri

    if parse_uri(output) in map(parse_uri, filter(None, [inputs, model, dictionary])):
        raise tb.ConfigError(f"the predictions would replace {output}; choose another output")
    target = _target(model, overrides, allow_change, None, trust)
    options: dict[str, Any] = {} if top_k is None else {"top_k": top_k}
    if target.is_config and onnx:
        raise tb.ConfigError("--onnx is for a deployed model; run `deploy --onnx` first")
    loaded = None if target.is_config else target.model(checkpoint, onnx=onnx)
    if loaded and (loaded.has_recipes or not target.is_run):
        if find_ranks().rank:
            return
        options |= target.file_keys(task) | ({"encoding": encoding} if encoding else {})
        failed = loaded.predict(
            inputs, output, task=task, num_workers=2, dictionary=dictionary, **options
        )
    else:
        which = which_of(checkpoint)
        failed = target.project().predict(
            inputs, output, task, which, encoding, dictionary, **options
        )
    say(f"Predictions: {output}" + f"; {len(failed):,} failed" * bool(failed))
    if failed:
        raise typer.Exit(_SOME_FAILED)


def deploy(
    model: Model,
    uri: Annotated[
        str | None, typer.Argument(help="The folder to write. [default: deployed/ in the output]")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also export and check ONNX.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Export ONNX with 8-bit weights.")] = False,
    checkpoint: Checkpoint = "best",
    overrides: Overrides = None,
    allow_change: Allowed = None,
    encoding: Encoding = None,
    trust: Trust = False,
) -> None:
    """Write a checkpoint's model for inference, with its classes, preprocessing and scores."""
    from torchbucket.cli._targets import which_of

    target = _target(model, overrides, allow_change, encoding, trust)
    kind: Any = "int8" if int8 else onnx
    loaded = None if target.is_config else target.model(checkpoint)
    if loaded and (loaded.has_recipes or not (kind and target.is_run)):
        if find_ranks().rank:
            return
        if unused := target.file_keys(None).keys() - {"encoding"}:
            raise tb.ConfigError(f"--set {min(unused)} needs a config")
        if uri is None and not target.is_run:
            raise tb.ConfigError(f"{model} is deployed already; say where its copy goes")
        folder = loaded.deploy(uri or f"{model.rstrip('/')}/deployed", onnx=kind)
    else:
        folder = target.project().executor.deploy(uri, onnx=kind, checkpoint=which_of(checkpoint))
    if not find_ranks().rank:
        show(f"Deployed: {folder}")


def check(
    config: Config, overrides: Overrides = None, encoding: Encoding = None, trust: Trust = False
) -> None:
    """Read every split and try one step, writing nothing. Exits with 1 if a sample is bad."""
    executor = _target(config, overrides, None, encoding, trust).project().executor
    report = executor.check()
    if executor.rank == 0:
        show(str(report))
    raise typer.Exit(0 if report.is_clean else 1)


def peek(
    config: Config,
    step: Annotated[int, typer.Option(help="The step, counted from 1 as in the log.")],
    whole: Annotated[bool, typer.Option("--whole", help="Print all of each text.")] = False,
    overrides: Overrides = None,
    trust: Trust = False,
) -> None:
    """Print what a step trains on, with each document's object and row."""
    from torchbucket.recipes import peek_at

    task, samples = peek_at(_target(config, overrides, None, None, trust).config(), step)
    show(f"Step {step}: {len(samples):,} samples of {task}")
    for number, origins in enumerate(samples):
        for source, name, tokens, text in origins:
            shown = f"{tokens:,} tokens  {(text if whole else text[:_TEXT_SHOWN])!r}" * bool(tokens)
            show("  ".join(filter(None, [str(number), source, name, shown])))


def _target(
    uri: str,
    overrides: list[str] | None,
    allowed: list[str] | None,
    encoding: str | None,
    trust: bool,
) -> "Target":
    from torchbucket.cli._targets import Target

    settings = [*(overrides or ()), *([f"encoding={encoding}"] if encoding else ())]
    return Target(uri, settings, allowed or (), trust)
