"""The keys of a config file. The JSON schema and the reference are made from these docstrings."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
)

from torchbucket._util.text import require_encoding
from torchbucket.storage import StoreConfig, as_folder

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Encoding = Annotated[Text, AfterValidator(require_encoding)]
# Wherever a list is taken, so is one value; and wherever a table has a name, so is the name.
Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Named = BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)
_Whole = BeforeValidator(lambda n: int(n) if type(n) is float and n.is_integer() else n)  # as 1e9
_Log = Literal["jsonl", "csv", "tensorboard", "wandb", "mlflow", "swanlab"]
UNDER_DATA = ("train", "valid", "test", "blocklist", "image_root")
# Keys about one set of files, which a deployed model does not remember.
OF_THESE_FILES = ("include", "exclude", "blocklist", "image_root", "encoding")


def is_file_key(key: str) -> bool:
    return key.endswith("_column") or key in (
        "columns",
        "label_separator",
        "missing",
        *OF_THESE_FILES,
    )


def _require_expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is no regular expression: {error}") from None
    return text


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class ModelSection(Section):
    """The model that all tasks share.

    Attributes:
        name: "lenet5", which is the default for images; "bilstm", the default for language;
            "huggingface"; or "package.module:name", also from the working directory. A model of
            your own is given `num_classes`, `classes` (by task), `channels` and `image_size` if it
            takes them.
        backbone: In place of `name`, a pretrained network for images, such as
            "timm/resnet18.a1_in1k", "torchvision/resnet18" or "microsoft/resnet-50", or a folder or
            URI with a copy of one from timm or the Hub.
        args: Further arguments for the model's constructor, or for a backbone's config.
    """

    name: Text | None = None
    backbone: Text | None = None
    args: dict[str, Any] = {}


class BiLstmArguments(Section):
    """The `args` of the model "bilstm", a small encoder that is trained from scratch.

    Attributes:
        embedding_size: The size of the vector for a token, for its spelling, and for each pair of
            characters that it is in.
        hidden_size: The size of the LSTM's state in each direction.
        layers: The number of layers.
        dropout: The rate of dropout.
    """

    embedding_size: PositiveInt = 64
    hidden_size: PositiveInt = 128
    layers: PositiveInt = 2
    dropout: float = Field(0.25, ge=0, lt=1)


class HuggingFaceArguments(Section):
    """The `args` of the model "huggingface", a pretrained encoder such as BERT or RoBERTa.

    Attributes:
        encoder: A name on the Hub, a folder or a URI. The model needs a fast tokenizer, and no code
            of its own.
        layers: Keep only this many of the lower layers, which is faster. By default all are kept.
        dropout: The rate of dropout above the encoder.
    """

    encoder: Text
    layers: PositiveInt | None = None
    dropout: float = Field(0.1, ge=0, lt=1)


class GroupSection(Section):
    """Parameters that get settings of their own. The first group that matches a parameter wins.

    Attributes:
        match: Shell patterns for the names of parameters or modules, such as "*.bias".
        lr: Their learning rate. By default it is the optimizer's.
        freeze: Whether to leave them untrained. A frozen BatchNorm keeps its statistics too.
        args: Other settings of the optimizer for them, such as `weight_decay`.
    """

    match: Annotated[list[Text], Listed] = Field(min_length=1)
    lr: NonNegativeFloat | None = None
    freeze: bool = False
    args: dict[str, Any] = {}


class OptimizerSection(Section):
    """The optimizer.

    Attributes:
        name: A class of `torch.optim`, or "package.module:name".
        lr: The learning rate.
        args: Further arguments for its constructor.
        groups: Groups of parameters, each written as a table `[[optimizer.groups]]`.
    """

    name: Text = "AdamW"
    lr: PositiveFloat = 1e-3
    args: dict[str, Any] = {}
    groups: list[GroupSection] = []


class SchedulerSection(Section):
    """How the learning rate changes.

    Attributes:
        name: "constant", "linear", "cosine", a class of `torch.optim.lr_scheduler`, or
            "package.module:name". A class is given the run's steps as `total_steps`, `T_max`,
            `total_iters` or `num_training_steps`.
        warmup: For the first three, the steps in which the rate rises from 0. A number below 1 is a
            share of all steps.
        args: Further arguments for a class.
    """

    name: Text = "constant"
    warmup: NonNegativeFloat = 0
    args: dict[str, Any] = {}


class AugmentSection(Section):
    """A random change to each training picture.

    Attributes:
        name: The change's name, as in `augment`.
        args: Its arguments, such as `degrees`.
    """

    name: Text
    args: dict[str, Any] = {}


class TaskSection(Section):
    """A task.

    Attributes:
        recipe: The kind of task: a ready recipe, or "package.module:name" for a function or a
            `Recipe` of your own.
        weight: Multiplies the task's loss in training. By default it is 1.
        train: The training data. A relative URI lies under `data`.
        valid: The data that is scored after each epoch.
        test: The data that is scored once, at the end.
    """

    recipe: Text
    weight: NonNegativeFloat | None = None
    train: Text | list[Text] | None = None
    valid: Text | list[Text] | None = None
    test: Text | list[Text] | None = None

    def training_settings(self) -> dict[str, Any]:
        """What a resume compares. Defaults are left out, so that a later release can add keys."""
        return self.model_dump(exclude={"weight", "train", "valid", "test"}, exclude_defaults=True)

    def file_keys(self) -> dict[str, Any]:
        """Those that say how its files are read."""
        return {
            key: v for key, v in self.model_dump(exclude_defaults=True).items() if is_file_key(key)
        }


class OwnTaskSection(TaskSection):
    """A task that a function of your own returns.

    Attributes:
        args: Further arguments for the function.
    """

    train: Text | None = None
    valid: Text | None = None
    test: Text | None = None
    args: dict[str, Any] = {}


class RecipeSection(TaskSection):
    """A task of a ready recipe.

    Attributes:
        valid_fraction: In place of `valid`, set aside about this share of `train`, chosen by each
            sample's name and the seed. Every class keeps a training sample, and a run keeps its
            split when files are added.
        teacher: A run or a deployed model with the same classes, to distil from.
        trust: Whether the teacher may import the code that it names. The built-in models and
            backbones do not need this.
        temperature: The temperature of the distillation.
    """

    valid_fraction: float | None = Field(None, gt=0, lt=1)
    teacher: Text | None = None
    trust: bool = False
    temperature: PositiveFloat = 2.0

    def training_settings(self) -> dict[str, Any]:
        """The other keys show in the data, or in the model's description."""
        keys = {"recipe", "augment", "label_smoothing", "temperature", "class_weights", "balance"}
        return self.model_dump(include=keys, exclude_defaults=True)


class ImageTaskSection(RecipeSection):
    """A task that classifies pictures.

    Attributes:
        include: Shell patterns for the paths to keep in every split, such as "daisy/*". A class
            folder that ends up empty is no class.
        exclude: Patterns of the same kind for paths to leave out.
        blocklist: A text file of pictures to leave out. Each line is a URI, or the end of one after
            any slash. Lines that name nothing are counted, and it is an error if all do.
        stratify: Whether `valid_fraction` takes its share of each class.
        groups: A regular expression such as `patient([0-9]+)`. Pictures in whose paths it finds the
            same text stay on the same side of `valid_fraction`.
        classes: The names of the classes in order. Labels that are numbers count among them from 0.
            By default they are those of `train`, sorted; finding them fetches all of WebDataset's
            `.cls` files, as `valid_fraction` and balancing do.
        image_column: The column with the pictures or their paths. By default it is the only such
            column.
        image_root: The folder where a table's paths start. By default it is the table's own.
        label_column: The column with the labels. By default it is `label`, `labels`, `class`,
            `category`, `target` or `tags`. With `multi_label` it may list columns that each hold 0
            or 1.
        label_separator: What stands between the labels in one cell. By default it is a comma, a
            semicolon or a vertical bar. A cell may also be a list, and a picture may have a row for
            each label.
        missing: Labels such as "NA" that stand for none, as an empty cell does.
        columns: The names of a table's columns, if it has no header.
        multi_label: Whether a picture has any number of labels, so that each class is predicted by
            itself.
        class_weights: "balanced" weighs each class's loss by its rarity. Or give a table such as `{
            tulips = 3 }`. With `multi_label` they weigh the pictures that have a class against
            those that lack it.
        balance: Whether to draw each class equally often, in place of each picture once an epoch.
        image_size: The side of the square that is cut from the middle. By default it is the
            backbone's own, 28 for LeNet-5, or else 224.
        resize: The shorter side is first scaled to this. By default it is the backbone's own, or
            else `image_size`.
        channels: 1 for grey, or 3 for colour. By default it is the backbone's own, 1 for LeNet-5,
            or else 3.
        mean: What is subtracted from pixels between 0 and 1: one number, or one for each channel.
            By default it is the backbone's own, or else 0.5.
        std: What they are then divided by, given in the same way as `mean`.
        augment: Random changes, which need torchvision: "crop", "shift", "flip", "vertical-flip",
            "rotate", "color", "erase", "trivial-augment", a class of `torchvision.transforms.v2`,
            or "package.module:name". Each takes and returns a uint8 tensor. For arguments, write `{
            name = "rotate", args = { degrees = 30 } }`.
        label_smoothing: The share of each target that is spread over all classes.
    """

    train: Annotated[list[Text], Listed] = Field(min_length=1)
    valid: Annotated[list[Text], Listed] = []
    test: Annotated[list[Text], Listed] = []
    include: Annotated[list[Text], Listed] = []
    exclude: Annotated[list[Text], Listed] = []
    blocklist: Text | None = None
    stratify: bool = False
    groups: Annotated[Text, AfterValidator(_require_expression)] | None = None
    classes: list[Text] | None = Field(None, min_length=2)
    image_column: Text | None = None
    image_root: Text | None = None
    label_column: Annotated[list[Text], Listed] = []
    label_separator: Annotated[str, StringConstraints(min_length=1)] | None = None
    missing: Annotated[list[str | int], Listed] = []
    columns: list[str] | None = None
    multi_label: bool = False
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    balance: bool = False
    image_size: PositiveInt | None = None
    resize: PositiveInt | None = None
    channels: Literal[1, 3] | None = None
    mean: Annotated[list[float], Listed] | None = None
    std: Annotated[list[PositiveFloat], Listed] | None = None
    augment: Annotated[list[Annotated[AugmentSection, Named]], Listed] = []
    label_smoothing: float = Field(0, ge=0, lt=1)


class TextSection(RecipeSection):
    """A task on text.

    Attributes:
        encoding: The encoding of this task's files. By default it is the config's.
    """

    train: Annotated[list[Text], Listed] = Field(min_length=1)
    valid: Annotated[list[Text], Listed] = []
    test: Annotated[list[Text], Listed] = []
    encoding: Encoding | None = None


class TextClassSection(TextSection):
    """A task that classifies texts.

    Attributes:
        text_column: The column with the texts.
        pair_column: A column with a second text, which the encoder reads together with the first.
        label_column: The column with the labels.
        columns: The names of a table's columns, if it has no header.
        classes: The names of the classes in order. A label that is a number and not among them is
            an index into them. By default they are those that a file of the Hub notes, or else
            `train` is read through for its labels, which are sorted.
        max_characters: The encoder reads this many characters of each text.
    """

    text_column: Text = "text"
    pair_column: Text | None = None
    label_column: Text = "label"
    columns: list[str] | None = None
    classes: list[Text] | None = Field(None, min_length=2)
    max_characters: PositiveInt = 2000


class LanguageSection(TextSection):
    """A task on the words of sentences.

    Attributes:
        unlabelled: Files of raw text, whose sentences the teacher labels for its student.
        word_column: The column with the words, counted from 1. By default the file's layout
            decides.
    """

    unlabelled: Annotated[list[Text], Listed] = []
    word_column: PositiveInt | None = None


class TaggingSection(LanguageSection):
    """A task that gives each word a tag.

    Attributes:
        tag_column: The column with the tags, counted from 1. In CoNLL-U, 5 takes XPOS. By default
            the file's layout decides.
    """

    tag_column: PositiveInt | None = None


class EntitySection(TaggingSection):
    """A task that finds named entities.

    Attributes:
        unit: With "character", it is trained and scored without being told where words end. That is
            the default beside a segmentation task, and otherwise it is "word".
    """

    unit: Literal["word", "character"] | None = None


class ExecutorSection(Section):
    """Keys that go to the Executor as they are."""

    output: Text
    batch_size: PositiveInt = 64
    micro_batch_size: PositiveInt | None = None
    drop_last: bool = False
    epochs: PositiveInt = 1
    steps: PositiveInt | None = None
    skip_steps: list[Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]] = []
    steps_per_epoch: PositiveInt | None = None
    tau: NonNegativeFloat = 1.0
    seed: NonNegativeInt = 0
    clip_grad_norm: PositiveFloat | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    pretrained: Text | None = None
    pretrained_checkpoint: Literal["best", "last"] | NonNegativeInt | None = None
    best: Annotated[list[Text], Listed] = []
    mode: Literal["min", "max"] | None = None
    patience: PositiveInt | None = None
    logs: Annotated[list[_Log], Listed] = ["jsonl"]
    log_every_steps: PositiveInt = 50
    checkpoint_every_steps: PositiveInt = 500
    keep_checkpoints: PositiveInt = 3
    num_workers: NonNegativeInt = 2
    max_bad_samples: NonNegativeInt = 0
    device: Text = "auto"
    fsdp: bool = False


class TrainingConfig(ExecutorSection):
    """A training run of torchbucket.

    Attributes:
        tokens: For a language model, how many tokens to train on, in place of `epochs` or `steps`.
        joint: Whether a step of a language task also trains the others that have the same
            sentences, from one pass of the encoder.
        data: A folder or URI under which the tasks' relative `train`, `valid` and `test` lie.
        cache: A local folder in which to keep decoded pictures. Those that get a "crop" are kept as
            their files.
        encoding: The encoding of the data's text files, and of the names in its archives.
        store: How to reach the store.
        model: The model, or just its name.
        optimizer: The optimizer, or just its name.
        scheduler: The schedule of the learning rate, or just its name.
        tasks: The tasks, each in a table `[tasks.NAME]`.
    """

    tokens: Annotated[PositiveInt, _Whole] | None = None
    joint: bool = False
    data: Text | None = None
    cache: Text | None = None
    encoding: Encoding = "utf-8"
    store: dict[str, Any] = Field({}, repr=False)
    model: Annotated[ModelSection, Named] = ModelSection()
    optimizer: Annotated[OptimizerSection, Named] = OptimizerSection()
    scheduler: Annotated[SchedulerSection, Named] = SchedulerSection()
    tasks: dict[str, TaskSection] = Field(min_length=1)

    def placed(self, uri: Any) -> Any:
        """A relative URI, or a list of them, under `data`."""
        if isinstance(uri, list):
            return list(map(self.placed, uri))
        is_relative = uri and "://" not in uri and not uri.startswith(("/", "~"))
        return as_folder(self.data) + uri.removeprefix("./") if self.data and is_relative else uri

    def placed_task(self, name: str) -> Any:
        """That task's table, with its relative URIs under `data`."""
        section = self.tasks[name]
        keys = [key for key in UNDER_DATA if hasattr(section, key)]
        return section.model_copy(update={key: self.placed(getattr(section, key)) for key in keys})

    def store_config(self) -> StoreConfig:
        return StoreConfig(**self.store)
