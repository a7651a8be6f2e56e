"""A causal-lm task's data: each source's files as a pack."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset

from torchbucket._errors import ConfigError
from torchbucket.data import ObjectDataset, find_objects, fingerprint, held, pack
from torchbucket.recipes._recipe import Builder
from torchbucket.recipes.causal_lm._settings import CausalSection, Reading, Source
from torchbucket.storage import Selection
from torchbucket.train import SPLITS


class Sources:
    def __init__(self, name: str, section: CausalSection, tokenizer: Any, builder: Builder) -> None:
        if bool(section.train) == bool(section.sources) or (
            section.sources and (section.valid or section.test)
        ):
            raise ConfigError(
                f"tasks.{name}: give either train, valid and test, or tables such as "
                f"[tasks.{name}.sources.web] that have them"
            )
        shared = section.model_dump(include=set(Reading.model_fields), exclude_unset=True)
        own = {name: section.model_dump(include=set(SPLITS))} if section.train else {}
        for key, each in section.sources.items():  # the task's own splits are under `data` already
            placed = {split: builder.config.placed(getattr(each, split)) for split in SPLITS}
            own[key] = each.model_dump(exclude_unset=True) | placed
        self.sources = {key: Source(**shared | keys) for key, keys in own.items()}
        if shared.get("manifest") and len(own) > 1:
            raise ConfigError(f"tasks.{name}.manifest: each source needs its own")
        self._name, self._section, self._tokenizer = name, section, tokenizer
        self._builder, self._trained = builder, set[str]()

    def for_training(self) -> dict[str, Any]:
        return {key: self._packed(key, "train") for key in self.sources}

    def for_scoring(self, split: str) -> Any:
        """The start of each source's split. Call `for_training` first."""
        most = -(-self._section.valid_tokens // self._section.length)
        parts: Any = [
            _Numbered(held(self._packed(key, split), self._builder.config.max_bad_samples, most), n)
            for n, (key, source) in enumerate(self.sources.items())
            if getattr(source, split)
        ]
        return ConcatDataset(parts) if parts else None

    def _packed(self, key: str, split: str) -> Any:
        source, store, length = self.sources[key], self._builder.store, self._section.length
        uris = getattr(source, split)
        found = find_objects(uris, store, Selection(), None)
        files = {found.root + found.key(number) for number in range(len(found))}
        if split == "train":
            self._trained |= files
        elif both := {file for file in files & self._trained if not file.endswith(".manifest")}:
            raise ConfigError(
                f"tasks.{self._name}: {min(both)} is in {split} and is trained on too, so its "
                "scores would be too good. Keep it outside the folders of train"
            )
        suffixes = {file.rpartition(".")[2].lower() for file in files}
        manifest = self._builder.config.placed(source.manifest) if split == "train" else None
        options: dict[str, Any] = {"manifest": manifest, "config": store}
        if "parquet" in suffixes:
            columns = [*filter(None, [source.prompt, source.column])]
            dataset = ObjectDataset.from_parquet(uris, columns=columns, **options)
        elif suffixes & {"bin", "npy"}:
            dataset = ObjectDataset.from_tokens(
                uris, length=length, dtype=source.dtype, config=store
            )
        else:
            dataset = ObjectDataset.from_lines(
                uris, encoding=self._builder.config.encoding, **options
            )
        reading = source.model_dump(include={"column", "prompt", "chat", "whole"})
        return pack(dataset, self._tokenizer, length=length, **reading)


class _Numbered:
    """Sequences with the number of their source."""

    def __init__(self, sequences: Any, source: int) -> None:
        self._sequences, self._source = sequences, source

    def __len__(self) -> int:
        return len(self._sequences)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return {**self._sequences[index], "source": self._source}

    def fingerprint(self) -> str:
        return f"{fingerprint(self._sequences)} {len(self)}"
