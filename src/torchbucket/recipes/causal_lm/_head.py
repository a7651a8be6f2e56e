"""The recipe `causal-lm`: its loss, its scores, its deployed files, and completing prompts."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchbucket._errors import ConfigError, DataError
from torchbucket.data import ObjectDataset, mix, text_of
from torchbucket.recipes._hub import import_package
from torchbucket.recipes._recipe import ReadyRecipe, Recipe
from torchbucket.recipes.causal_lm._builder import CausalBuilder
from torchbucket.recipes.causal_lm._settings import CausalSection
from torchbucket.recipes.causal_lm._sources import Sources
from torchbucket.storage import StoreConfig
from torchbucket.train import Counts, Task

_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")


class CausalHead(ReadyRecipe):
    Settings, builder, collate_fn = CausalSection, CausalBuilder, list

    @classmethod
    def build(cls, name: str, settings: CausalSection, builder: Any) -> tuple[Recipe, Task]:
        tokenizer = builder.tokenizer
        data = Sources(name, settings, tokenizer, builder)
        packs = data.for_training()
        weights = {key: source.weight for key, source in data.sources.items()}
        facts = {
            "tokenizer": tokenizer.backend_tokenizer.to_str(),
            "special": {key: getattr(tokenizer, key) for key in _SPECIAL},
            "max_new_tokens": settings.max_new_tokens,
        }
        if any(source.chat for source in data.sources.values()):
            facts["chat_template"] = tokenizer.chat_template
        head = cls(name, (), facts)
        return head, Task(
            name,
            train=mix(packs, weights) if settings.sources else packs[name],
            valid=None if builder.is_for_peeking else data.for_scoring("valid"),
            test=None if builder.is_for_peeking else data.for_scoring("test"),
            loss=head.loss,
            lanes=settings.lanes,
            metrics={"perplexity": Perplexity(list(packs) if settings.sources else [])},
            metric_inputs=head.metric_inputs,
            model_inputs=_refuse_onnx,
            deployed_files=partial(_files, tokenizer),
        )

    def forward(self, model: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """Each sequence's summed loss, and how many of its tokens count."""
        # Without a cache or a mask, transformers keeps documents apart by their positions.
        inputs = {key: batch[key] for key in ("input_ids", "position_ids")}
        logits = model(**inputs, use_cache=False).logits
        labels = functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        losses = functional.cross_entropy(
            logits.flatten(0, 1).float(), labels.flatten(), reduction="none"
        )
        return losses.view(labels.shape).sum(1), (labels != -100).sum(1)

    def loss(self, model: Any, batch: Any) -> tuple[Tensor, Tensor]:
        sums, counts = self.outputs(model, batch)
        return sums.sum(), counts.sum()

    def metric_inputs(self, model: Any, batch: Any) -> tuple[Any, ...]:
        return *self.outputs(model, batch), batch.get("source")

    def deployed_files(self, model: Any) -> Mapping[str, bytes]:
        return _files(self._tokenizer, model)

    def example_inputs(self) -> tuple[Any, ...]:
        return _refuse_onnx(None)

    def read_inputs(self, source: Any, encoding: str, config: StoreConfig | None) -> Any:
        """A list of prompts, or files with one on each line. A JSON line has it as "prompt"."""
        if not isinstance(source, str | os.PathLike):
            return source
        read = partial(text_of, column="prompt")
        return ObjectDataset.from_lines(source, transform=read, encoding=encoding, config=config)

    def predict(self, model: Any, batch: Sequence[Any]) -> Iterable[str]:
        """The likeliest token each time. A prompt's result does not depend on its batch."""
        tokenizer, most = self._tokenizer, self.facts["max_new_tokens"]
        prompts = list(map(self._tokens_of, batch))
        room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        if (longest := max(map(len, prompts))) >= room:
            raise DataError(
                f"a prompt has {longest:,} tokens, and the model takes at most {room:,}"
            )
        if longest + most > room and len(batch) > 1:
            return [text for prompt in batch for text in self.predict(model, [prompt])]
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(model.device)
        tokens = model.generate(
            **inputs,
            max_new_tokens=min(most, room - longest),
            do_sample=False,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
        # Decoded with its prompt, since some tokenizers drop the space at the start of a text.
        decode = partial(tokenizer.batch_decode, skip_special_tokens=True)
        pairs = zip(decode(tokens), decode(prompts), strict=True)
        return [whole.removeprefix(prompt) for whole, prompt in pairs]

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        special = {key: self.facts["special"][key] for key in _SPECIAL}
        special["pad_token"] = special["pad_token"] or special["eos_token"]
        return import_package("transformers").PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(self.facts["tokenizer"]),
            chat_template=self.facts.get("chat_template"),
            padding_side="left",
            clean_up_tokenization_spaces=False,
            **special,
        )

    def _tokens_of(self, prompt: Any) -> list[int]:
        tokenizer, is_chat = self._tokenizer, "chat_template" in self.facts
        if is_chat:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        if not isinstance(prompt, str):
            raise DataError(f"a prompt must be text, not {type(prompt).__name__}")
        tokens: list[int] = tokenizer(prompt, add_special_tokens=not is_chat)["input_ids"]
        if not is_chat and tokens[-1:] == [tokenizer.eos_token_id]:
            tokens.pop()
        return tokens or [tokenizer.eos_token_id]


class Perplexity(Counts):
    """That of each source, if `names` are given. Otherwise, and for training data, that of all."""

    higher_is_better = False

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(len(names) + 1, 2)  # in millionths, since not every device has float64
        self._names = names

    def update(self, sums: Tensor, counts: Tensor, sources: Tensor | None) -> None:
        sources = torch.full_like(counts, len(self._names)) if sources is None else sources
        self.counts.index_add_(0, sources, torch.stack([(sums * 1e6).long(), counts], 1))

    def compute(self) -> Mapping[str, Tensor] | Tensor:
        sums, counts = self.counts.cpu().double().T
        each = (sums / 1e6 / counts).exp()
        return {name: each[n] for n, name in enumerate(self._names) if counts[n]} or each[-1]


def _files(tokenizer: Any, model: Any) -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], "float32"
    with tempfile.TemporaryDirectory() as folder:
        for part in (tokenizer, config, model.generation_config):
            part.save_pretrained(folder)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _refuse_onnx(batch: Any) -> tuple[Any, ...]:
    raise ConfigError("deploy a causal language model without ONNX; optimum can export that folder")
