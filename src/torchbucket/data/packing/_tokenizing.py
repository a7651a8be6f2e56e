"""From samples to tokens, with a Hugging Face tokenizer or a function of the user's."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from torchbucket._errors import ConfigError
from torchbucket.data._item import Item

IGNORED = -100  # the label that transformers' losses pass over

_JSON_LINES = (".json", ".jsonl", ".ndjson")
_MARK = "\ue000"  # stands for a message's content, to find its place in a template's text
_PROBE = "The 3 naïve cafés' <b>tokens</b>:\n\t2,048.5 个词元, and MORE!  "


class Document(NamedTuple):
    """`is_learnt` is None if the loss counts all of its tokens."""

    tokens: NDArray[np.int32]
    is_learnt: NDArray[np.bool_] | None = None


class Function:
    """The user's own. `prepare` runs on one sample, so that a bad one can be named."""

    padding = 0

    def __init__(self, function: Any) -> None:
        if not callable(function):
            raise ConfigError(
                f"tokenize must be a tokenizer from transformers or a function, not {function!r}. "
                "Wrap one from the tokenizers package in PreTrainedTokenizerFast"
            )
        self._function = function
        self.name: str = getattr(function, "__qualname__", type(function).__name__)

    def prepare(self, sample: Any) -> Any:
        return sample

    def __call__(self, prepared: list[Any]) -> list[Document]:
        results = self._function(prepared)
        if isinstance(results, Mapping) or len(results) != len(prepared):
            raise ConfigError(f"{self.name} must return a list with the tokens of each sample")
        return list(map(self._document, results))

    def traits(self) -> object:
        """What tells it from others, beside the tokens of a few documents."""
        return None

    def decode(self, tokens: NDArray[np.int32]) -> str:
        return " ".join(map(str, tokens.tolist()))

    def _document(self, result: Any) -> Document:
        if not isinstance(result, Mapping):
            return Document(as_tokens(result))
        tokens = as_tokens(result["input_ids"])
        labels = np.asarray(result.get("labels", result["input_ids"]))
        if labels.shape != tokens.shape or ((labels != tokens) & (labels != IGNORED)).any():
            raise ConfigError(f"each label from {self.name} must be its token, or {IGNORED}")
        return Document(tokens, labels != IGNORED)


def as_tokens(values: Any) -> NDArray[np.int32]:
    tokens = np.asarray(values)
    if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
        raise ConfigError(f"tokens must be a flat list of whole numbers, not {values!r:.80}")
    return tokens.astype(np.int32)


class _Text(NamedTuple):
    """`learnt` has the spans of characters that the loss counts, or is None for all."""

    text: str
    learnt: list[tuple[int, int]] | None = None


class HuggingFace:
    def __init__(self, tokenizer: Any, column: str, prompt: str | None, chat: bool) -> None:
        self._tokenizer, self._column, self._prompt, self._chat = tokenizer, column, prompt, chat
        self.name: str = tokenizer.name_or_path or type(tokenizer).__name__
        self._end = tokenizer.eos_token_id
        if self._end is None:
            raise ConfigError(f"{self.name} has no eos_token to end a document with; set one")
        if chat and not tokenizer.chat_template:
            raise ConfigError(f"{self.name} has no chat_template; set one")
        if (chat or prompt) and not tokenizer.is_fast:
            raise ConfigError(f"a loss mask needs a fast tokenizer, and {self.name} is not one")
        self.padding = self._end if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def prepare(self, sample: Any) -> _Text | Document:
        if isinstance(sample, torch.Tensor | np.ndarray):
            return Document(as_tokens(sample))
        is_line, sample = isinstance(sample, Item), _parsed(sample, self._column)
        if is_line and isinstance(sample, str) and self._column != "text":
            raise LookupError(f"it is no JSON object with a column {self._column!r}")
        value = text_of(sample, self._column)
        if self._chat:
            return self._conversation(value)
        if isinstance(value, Item):
            value = value.read().decode("utf-8-sig")
        prompt = _cell(sample, self._prompt) if self._prompt else None
        if not all(isinstance(text, str | None) for text in (value, prompt)):
            advice = "; for a list of messages, pass chat=True" * isinstance(value, list)
            raise TypeError(f"{self._column!r} is no text but {type(value).__name__}{advice}")
        text = (prompt or "") + (value or "")
        if not text.isascii():  # JSON can hold half of a character, which tokenizers refuse
            text = text.encode(errors="replace").decode()
        return _Text(text, [(len(prompt), len(text))] if prompt else None)

    def __call__(self, prepared: list[Any]) -> list[Document]:
        texts = [each for each in prepared if isinstance(each, _Text) and each.text]
        encoded = self._encode([each.text for each in texts]) if texts else ()
        found = (self._document(text, *each) for text, each in zip(texts, encoded, strict=True))
        empty = Document(np.empty(0, np.int32))
        return [
            each if isinstance(each, Document) else next(found) if each.text else empty
            for each in prepared
        ]

    def traits(self) -> object:
        tokenizer = self._tokenizer
        vocabulary = sorted(tokenizer.get_vocab().items())
        template = tokenizer.chat_template if self._chat else None
        return vocabulary, self._end, template, tokenizer(_PROBE)["input_ids"]

    def _encode(self, texts: list[str]) -> Iterable[tuple[list[int], Any]]:
        """Each one's tokens, and their offsets if a mask needs them."""
        tokenizer, options = self._tokenizer, {"add_special_tokens": not self._chat}
        if not tokenizer.is_fast:
            return ((ids, None) for ids in tokenizer(texts, verbose=False, **options)["input_ids"])
        if get_worker_info():  # each would start a thread for every core
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        # Its own call also works out every token's text and offsets, which takes a third longer.
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()  # as that call does, since the last one's settings stay
        backend.no_padding()
        backend.encode_special_tokens = tokenizer.split_special_tokens
        if self._chat or self._prompt:
            return ((each.ids, each.offsets) for each in backend.encode_batch(texts, **options))
        return ((each.ids, None) for each in backend.encode_batch_fast(texts, **options))

    def decode(self, tokens: NDArray[np.int32]) -> str:
        return str(self._tokenizer.decode(tokens.tolist()))

    def _document(self, text: _Text, ids: list[int], offsets: Any) -> Document:
        ends = [self._end] * (not self._chat and ids[-1:] != [self._end])
        tokens = np.array(ids + ends, np.int32)
        if text.learnt is None:
            return Document(tokens)
        is_learnt, spans = np.zeros(len(tokens), bool), np.array(offsets, int).reshape(-1, 2)
        for start, stop in text.learnt:
            is_learnt[: len(ids)] |= (spans[:, 1] > start) & (spans[:, 0] < stop)
        is_learnt[-1:] |= not self._chat
        return Document(tokens, is_learnt)

    def _conversation(self, messages: Sequence[Mapping[str, Any]]) -> _Text:
        """The loss counts what the model has to say: from after its cue to the end of its turn."""
        if not isinstance(messages, list):
            raise TypeError(f"{self._column!r} is no list of messages")

        def render(some: Sequence[Any], cue: bool = False) -> str:
            apply = self._tokenizer.apply_chat_template
            return apply(some, tokenize=False, add_generation_prompt=cue) if some else ""

        whole, learnt = render(messages), list[tuple[int, int]]()
        for at, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if at and whole.startswith(after := render(messages[: at + 1])):
                learnt.append((_in_common(render(messages[:at], cue=True), whole), len(after)))
            else:  # a first turn has no cue, and some templates drop earlier turns' reasoning
                marked = [*messages[:at], {**message, "content": _MARK}]
                before, _, rest = render(marked + messages[at + 1 :]).partition(_MARK)
                ending = _in_common(render(marked).partition(_MARK)[2], rest)
                stop = len(whole) - _in_common(rest[::-1], whole[::-1]) + ending
                learnt.append((_in_common(before, whole), stop))
        return _Text(whole, learnt)


def _in_common(one: str, other: str) -> int:
    """How many of their first characters."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def text_of(sample: Any, column: str) -> Any:
    """A string or a plain line is the text itself. A dict or a JSON line has it in `column`."""
    return sample if isinstance(sample := _parsed(sample, column), str) else _cell(sample, column)


def _parsed(sample: Any, column: str) -> Any:
    """A line is JSON if its file's name says so, or if it is an object that has the column."""
    if not isinstance(sample, Item):
        return sample
    name, text = sample.key.rpartition("/")[2].lower(), sample.read().decode("utf-8-sig")
    if any(suffix in name for suffix in _JSON_LINES):
        return json.loads(text)
    with contextlib.suppress(ValueError):
        if text.startswith("{") and column in (row := json.loads(text)):
            return row
    return text


def _cell(sample: Any, column: str) -> Any:
    if not isinstance(sample, Mapping) or column not in sample:
        found = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
        raise LookupError(
            f"it has no column {column!r}, but {found}; name the right one as column="
        )
    return sample[column]
