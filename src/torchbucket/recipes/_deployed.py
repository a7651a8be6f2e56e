"""`load_model` and `DeployedModel`: using a trained model without its config or its data."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import create_model
from torch import nn

from torchbucket._errors import ConfigError, DataError, Error, NotFoundError, require_at_least
from torchbucket._util.collectives import RankGroup
from torchbucket._util.seeds import generators_restored
from torchbucket._util.text import require_encoding
from torchbucket.recipes._models import build_model, is_known_model
from torchbucket.recipes._recipe import Recipe, Teacher
from torchbucket.recipes._registry import RECIPES, find_recipe
from torchbucket.recipes.config._reading import validated
from torchbucket.recipes.config._sections import TaskSection, is_file_key
from torchbucket.recipes.language._dictionary import Dictionary, Words
from torchbucket.storage import StoreConfig, Uri, parse_uri
from torchbucket.train import (
    Confusion,
    Onnx,
    Passes,
    Reading,
    Replica,
    Which,
    choose_device,
    choose_task,
    confusions_of,
    deploy,
    first_field,
    predict,
    read_deployment,
    read_onnx,
    read_saved,
    require_exportable,
    require_samples,
    rows_of_output,
    run_with_onnx,
    score,
)


class DeployedModel:
    """A trained model with its classes and its preparation of inputs. `load_model` makes it.

    It works in one process, also under torchrun.

    Attributes:
        model: The `nn.Module`, in evaluation mode.
        classes: By task, the names of its classes in label order.
        description: The `description` that the Executor was given, without its key "training".
        run: The URI of the run that trained it, or None if the file does not say.
        step: The training step of its weights.
        scores: Its validation scores in that run, under names such as "flowers/accuracy".
        preprocessing: By task, how inputs are prepared, for running the model by other means. An
            image task has `mode`, `resize`, `interpolation`, `crop`, `divide_by`, `mean` and `std`,
            in the order of their use; `outputs`, the start and stop of its columns in the model's
            output; and the `activation` that turns those into probabilities.
        confusion: By task, the confusion matrix of the latest `evaluate`. Each has `classes`, and
            `counts` with a row for each true class and a column for each predicted one.
    """

    def __init__(
        self,
        replica: Replica,
        document: Mapping[str, Any],
        *,
        trust: bool,
        runs_onnx: bool,
        config: StoreConfig | None,
    ) -> None:
        self.model = replica.model.eval()
        self.classes: dict[str, list[str]] = document["classes"]
        self.description: dict[str, Any] = document["description"]
        self.run: str | None = document.get("run")
        self.step: int = document.get("step", 0)
        self.scores: dict[str, float] = document.get("scores", {})
        self.confusion: dict[str, Confusion] = {}
        self._replica, self._config, self._document = replica, config, document
        self._runs_onnx = runs_onnx
        self._heads = {name: self._head(name, trust) for name in self.classes}
        for head in filter(None, self._heads.values()):
            head.meet(filter(None, self._heads.values()))
            head.file_keys = document.get("notes", {}).get("reading", {}).get(head.name, {})
        self.preprocessing = {
            name: own
            for name, head in self._heads.items()
            if head and (own := head.preprocessing())
        }

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call `model` without gradients. The arguments are neither prepared nor moved.

        Args:
            *args: The model's positional arguments.
            **kwargs: The model's keyword arguments.

        Returns:
            The model's output.
        """
        return self.model(*args, **kwargs)

    def predict(
        self,
        inputs: Any,
        output: Uri | None = None,
        *,
        task: str | None = None,
        batch_size: int = 64,
        num_workers: int = 0,
        encoding: str = "utf-8",
        dictionary: Words = None,
        **options: Any,
    ) -> list[Any]:
        """Predict a result for each input. A recipe reads and prepares them as in training.

        A picture that cannot be read gets a result with an "error", and the others are predicted.
        If predicting picture files into `output` is interrupted, the same call goes on from there.

        Args:
            inputs: For a ready recipe, the URI of a file or a folder, a pattern, or a list. A list
                holds URIs, bytes or PIL images for pictures, and texts for language. For a task on
                words an entry may be a list of words, and for pairs of texts it is a pair. For a
                task without a recipe, `inputs` is a dataset.
            output: The URI of a file for the results, or None to return them. A name that ends in
                ".jsonl" gives JSON Lines and ".csv" gives CSV. For language tasks ".conllu" gives
                CoNLL-U. Any other gives tab-separated lines.
            task: The task's name. None means the only one. For language tasks, "all" divides each
                text into sentences and gives the results of every task. So does None, if the model
                has several tasks and one of them is on words or characters.
            batch_size: How many inputs the model takes at once.
            num_workers: How many processes read the inputs; with 0 this one does. Dividing texts
                into sentences uses none.
            encoding: The encoding of text files that have no byte order mark.
            dictionary: For language tasks on words, the words to keep whole: a list, or the URI of
                a file with one on each line. Case matters. None means no such words.
            **options: Options of the recipe. For pictures, `top_k` gives that many classes, and
                `image_column`, `image_root` and `columns` say how to read a table.

        Returns:
            The results in the order of the inputs. That of a picture is a dict with "input",
            "label" and "probability", and that of a task without a recipe is a row of the model's
            output. With "all", each text or file gets a list of its sentences. With `output`, only
            the results that have an "error" are returned.

        Raises:
            ConfigError: The model has no such task, or the task does not take these inputs or
                options.
            DataError: A file is not in a form that the recipe reads.
            NotFoundError: There is nothing at the URI of the inputs.
        """
        from torchbucket.recipes.language._documents import Documents, heads_for_documents

        require_at_least(1, batch_size=batch_size)
        words = Dictionary.of(dictionary, encoding := require_encoding(encoding), self._config)
        if heads := heads_for_documents(self._heads, task, output):
            if options:
                raise ConfigError(
                    f"a language model's predict does not take {' and '.join(options)}"
                )
            documents = Documents(self.model, heads, words, batch_size)
            return documents.predict(inputs, output, encoding, self._config)
        head = choose_task(self._heads, task)
        if head and (given := {k: options.pop(k) for k in head.input_keys if k in options}):
            head = copy.copy(head)
            head.file_keys = {**head.file_keys, **given}
        dataset = head.read_inputs(inputs, encoding, self._config) if head else inputs
        if dictionary is not None:
            dataset = words.marked(dataset)
        require_samples(dataset, "inputs" if head else "for a task of your own, inputs")
        reading = self._reading(batch_size, num_workers)
        feed = reading.feed(dataset, head.collate_fn if head else None, "inputs")
        function = head.predict if head else partial(rows_of_output, first_field)
        return predict(Passes(self._replica), function, options, feed, output, self._config)

    def evaluate(
        self,
        data: Uri | Sequence[Uri],
        *,
        task: str | None = None,
        batch_size: int = 64,
        num_workers: int = 0,
        encoding: str = "utf-8",
        **keys: Any,
    ) -> dict[str, float]:
        """Score one task on labelled data. For a classifier it also sets `confusion`.

        Args:
            data: A URI or a list of them, of any kind that a config can give as `test`.
            task: The task's name. None means the only one.
            batch_size: How many samples the model takes at once.
            num_workers: How many processes read the data; with 0 this one does.
            encoding: The encoding of text files that have no byte order mark.
            **keys: Keys of the task's table in a config that say how files are read, such as
                `label_column`. The others are as in training, except that `include`, `exclude`,
                `blocklist` and `image_root` are not remembered.

        Returns:
            The loss and the task's metrics, under names such as "flowers/accuracy".

        Raises:
            ConfigError: `can_evaluate` is false for the task, or a key is not about reading files.
            DataError: The data is not in a form that the recipe reads, or has a class that a
                classifier lacks.
            NotFoundError: There is nothing at one of the URIs.
        """
        name = choose_task({name: name for name in self._heads}, task)
        if not (head := self._heads[name]) or not self.can_evaluate(name):
            raise ConfigError(f"the task {name!r} can be scored only by its config or its script")
        uris = [os.fspath(u) for u in ([data] if isinstance(data, str | os.PathLike) else data)]
        table = {**head.file_keys, **keys, "recipe": head.facts["recipe"], "train": uris}
        settings = validated(_with_optional_keys(head.Settings, table), table, [])
        if unused := [key for key in keys if not is_file_key(key)]:
            raise ConfigError(
                f"{unused[0]} is part of the model or its training, and cannot be changed"
            )
        scored = head.read_labelled(settings, require_encoding(encoding), self._config)
        feed = self._reading(batch_size, num_workers).feed(scored.train, scored.collate_fn, "data")
        scores = score(Passes(self._replica), scored, feed)
        self.confusion = confusions_of([scored])
        return scores

    def can_evaluate(self, task: str) -> bool:
        """Tell whether `evaluate` can score a task.

        Args:
            task: The task's name.

        Returns:
            True for the ready recipes except "causal-lm", and for any `Recipe` that defines
            `read_labelled`.

        Raises:
            ConfigError: The model has no such task.
        """
        head = choose_task(self._heads, task)
        return head is not None and type(head).read_labelled is not Recipe.read_labelled

    @property
    def has_recipes(self) -> bool:
        """Whether every task has a recipe, so that `predict` takes raw inputs for all of them."""
        return all(self._heads.values())

    def deploy(self, uri: Uri, *, onnx: Onnx = False) -> str:
        """Write this model to a folder that `load_model` reads, perhaps with an ONNX export.

        Args:
            uri: The folder. A model that is there already is replaced.
            onnx: True also writes `model.onnx`, and "int8" gives that 8-bit weights. Nothing is
                written unless onnxruntime gives PyTorch's outputs. It needs PyTorch 2.6 and the
                packages onnx, onnxruntime and onnxscript.

        Returns:
            The folder's URI.

        Raises:
            ConfigError: The model was loaded with `onnx=True`. Or it cannot be exported, as when
                its first task has no recipe that defines `example_inputs`.
        """
        if self._runs_onnx:  # such a model may have dropped PyTorch's copy of the weights
            raise ConfigError(
                "a model that runs ONNX cannot be deployed; load it without onnx=True"
            )
        require_exportable(self._replica, onnx)
        heads = list(self._heads.values())
        if onnx and not heads[0]:
            raise ConfigError("ONNX needs a batch of this model's data; deploy from its Executor")
        deploy(
            self._replica,
            folder := str(parse_uri(uri)),
            self._document,
            onnx=onnx,
            example=heads[0].example_inputs if heads[0] else tuple,
            file_makers=[head.deployed_files for head in heads if head],
            scored=([], self._reading(1, 0)),
            config=self._config,
        )
        return folder

    def _reading(self, batch_size: int, num_workers: int) -> Reading:
        return Reading(ranks=self._replica.ranks, batch_size=batch_size, num_workers=num_workers)

    def _head(self, name: str, trust: bool) -> Recipe | None:
        tasks = self.description.get("tasks")
        facts = tasks.get(name) if isinstance(tasks, dict) else None
        if not isinstance(facts, dict) or not isinstance(recipe := facts.get("recipe"), str):
            return None
        if ":" in recipe and not trust:
            raise ConfigError(
                f"the task {name!r} would import the recipe {recipe!r}. If you trust the file, "
                "pass trust=True (--trust, or trust = true beside a config's teacher)"
            )
        kind = find_recipe(recipe) if recipe in RECIPES or ":" in recipe else None
        return kind(name, self.classes[name] or (), facts) if kind else None


def load_model(
    uri: Uri,
    *,
    checkpoint: Which = None,
    model: nn.Module | None = None,
    trust: bool = False,
    onnx: bool = False,
    device: str | torch.device = "cpu",
    config: StoreConfig | None = None,
) -> DeployedModel:
    """Load a deployed model, or the model in a run's checkpoint. It needs no training data.

    A deployed model is read without unpickling anything. The model is built as its
    `description["model"]` says, which a config sets for you. From a script, give the Executor
    `description={"model": {"name": "package.module:function", "args": {...}}}`, or pass `model`.

    Args:
        uri: The folder that `deploy` wrote, its `model.safetensors`, or the output of a run.
        checkpoint: Which of a run's checkpoints to load: "best", "last" or a step. None takes the
            deployed model at `uri` if there is one, and otherwise the best checkpoint.
        model: A module to load the weights into. None builds the one that the description names.
        trust: Let the description name any model or recipe, which is imported and called. Without
            it, only torchbucket's own, torchvision's and the pretrained backbones are built.
        onnx: Run the deployed `model.onnx` with onnxruntime, on the CPU, in place of PyTorch.
        device: Where the model runs, such as "cuda:1". "auto" takes an accelerator if there is one.
        config: How to reach the store, also for the inputs and outputs of the result's methods.
            None means the default settings.

    Returns:
        The model, ready to predict.

    Raises:
        NotFoundError: `uri` has neither a deployed model nor a checkpoint, or lacks `model.onnx`.
        ConfigError: The model needs `trust`, `model` or a package that is not installed, or the
            device cannot be used.
        DataError: The files are damaged, or the weights do not fit the model.
    """
    if onnx and str(device).partition(":")[0] not in ("auto", "cpu"):
        raise ConfigError(f"onnx=True runs on the CPU, not on {device}")
    document, weights = _read(uri, checkpoint, config)
    try:
        if model is None:
            with generators_restored():
                model = build_model(_named_model(document["description"], uri, trust))
        replica = Replica(model, choose_device("cpu" if onnx else device), RankGroup(alone=True))
        replica.load_weights(weights)
        del weights
        if onnx:
            run_with_onnx(replica.model, read_onnx(uri, config), document)
        return DeployedModel(replica, document, trust=trust, runs_onnx=onnx, config=config)
    except Error:
        raise
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"cannot load the model in {uri}: {error}") from error


def _read(uri: Uri, which: Which, config: StoreConfig | None) -> tuple[Any, Any]:
    missing: Error = ConfigError(f"{uri} is no run's output, so it has no checkpoint {which!r}")
    if which is None:
        try:
            return read_deployment(uri, config)
        except NotFoundError as error:
            missing = NotFoundError(f"{error}. Nor is {uri} a run with a checkpoint")
    if (saved := read_saved(uri, which, config)) is None:
        raise missing
    if saved.document is None:
        raise DataError(
            f"the checkpoint in {uri} does not describe its model, since an earlier version or "
            "another loop saved it. Give the run's config file, or `torchbucket deploy` with that"
        )
    return saved.document, saved.state["model"]


def _with_optional_keys(kind: type[TaskSection], table: Mapping[str, Any]) -> type[TaskSection]:
    """A user's recipe may require keys that a deployed model does not remember."""
    required = {key for key, field in kind.model_fields.items() if field.is_required()}
    lacking: dict[str, Any] = dict.fromkeys(required - table.keys(), (Any, None))
    return create_model(kind.__name__, __base__=kind, **lacking) if lacking else kind


def load_teacher(uri: str, task: str, trust: bool, config: StoreConfig) -> Teacher:
    """The model at `uri`, with its head for the task of that name, or else its only one."""
    deployed = load_model(uri, trust=trust, config=config)
    heads = deployed._heads
    head = heads.get(task) or (next(iter(heads.values())) if len(heads) == 1 else None)
    if head is None:
        raise ConfigError(f"tasks.{task}.teacher: {uri} has no such recipe; it has {list(heads)}")
    return Teacher(deployed.model, head)


def _named_model(description: Mapping[str, Any], uri: Uri, trust: bool) -> Mapping[str, Any]:
    named = description.get("model")
    if not isinstance(named, dict) or not isinstance(named.get("name"), str):
        raise ConfigError(f"{uri} does not say how to build its model; pass one as model=")
    if not trust and not is_known_model(named["name"]):
        raise ConfigError(
            f"{uri} would import and call {named['name']!r}. If you trust the file, pass "
            "trust=True (--trust, or trust = true beside a config's teacher); or build the model "
            "yourself and pass it as model="
        )
    return named
