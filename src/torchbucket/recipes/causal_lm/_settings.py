"""The keys of a causal-lm task."""

from __future__ import annotations

from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from torchbucket.recipes.config._sections import Section, TaskSection, Text


class Reading(Section):
    """How documents are read.

    Attributes:
        column: The key of the text in a row or a JSON line.
        prompt: The key of a text that comes before that of `column`, and is left out of the loss.
        chat: Whether `column` has a list of messages, for the tokenizer's chat template. The loss
            then counts only the assistant's turns.
        whole: Whether each document stays in one sequence, and loses its end if it is longer. By
            default that is so with `prompt` or `chat`.
        dtype: The type of the tokens in raw token files, such as "uint16".
        manifest: Where to keep the index of the training files. Give one for a large Parquet
            corpus.
    """

    column: Text = "text"
    prompt: Text | None = None
    chat: bool = False
    whole: bool | None = None
    dtype: Text | None = None
    manifest: Text | None = None


class Source(Reading):
    """One source of a language model's text. Keys that it lacks are taken from the task.

    Attributes:
        train: The training files: Parquet, tokens (`.bin`, `.npy`) or lines, by their suffixes.
        valid: The files that are scored after each epoch.
        test: The files that are scored once, at the end.
        weight: Its share of the tokens.
    """

    train: Text | list[Text]
    valid: Text | list[Text] | None = None
    test: Text | list[Text] | None = None
    weight: NonNegativeFloat = 1.0


class CausalSection(TaskSection, Reading):
    """A task that trains a language model on raw text.

    Attributes:
        sources: Several sources, each in a table `sources.NAME`. With only one, write `train`,
            `valid` and `test` in the task itself.
        tokenizer: A name on the Hub, a folder or a URI. By default it is that of the model.
        length: The tokens in a sequence.
        lanes: How many streams of documents a batch draws on. With more ranks than this, some
            tokenize the same text. By default the batch's size decides.
        valid_tokens: How many tokens are scored, from the start of each source's `valid` and
            `test`.
        max_new_tokens: The most tokens that `predict` adds to a prompt.
    """

    sources: dict[str, Source] = Field({})
    tokenizer: Text | None = None
    length: int = Field(1024, ge=2)
    lanes: PositiveInt | None = None
    valid_tokens: PositiveInt = 1_000_000
    max_new_tokens: PositiveInt = 64

    def training_settings(self) -> dict[str, Any]:
        """The other keys show in the data."""
        return {"recipe": self.recipe}


class ModelArguments(Section):
    """The `args` of a language model.

    Attributes:
        pretrained: A model to start from, with its weights: a name on the Hub, a folder or a URI.
        like: A model whose architecture to take, with new weights.
        config: Changes to the configuration of either. Given alone, it needs a `model_type`.
    """

    pretrained: Text | None = None
    like: Text | None = None
    config: dict[str, Any] = Field({})
