"""A Hugging Face model as the encoder.

Its config and tokenizer become part of our model's description, so a deployed model needs no hub.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchbucket._errors import ConfigError
from torchbucket.checkpoint import is_sharded
from torchbucket.recipes._hub import import_package, loading, safe_config
from torchbucket.recipes.language._padding import Group, groups_of, unpadded
from torchbucket.recipes.language._sentences import BETWEEN_TEXTS
from torchbucket.storage import StoreConfig

_LAYERS = "num_hidden_layers"
_LONGEST_WINDOW = 512
_RESERVED_POSITIONS = 2  # RoBERTa and its kin start counting after the padding's number


def read_pretrained(
    source: str, layers: int | None, store: StoreConfig
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The encoder's arguments and its weights, from a name on the hub, a folder or a URI.

    Args:
        layers: Keep only this many, from the bottom.
    """
    transformers = import_package("transformers")
    with loading("model.args.encoder", source, store) as place:
        config = transformers.PretrainedConfig.get_config_dict(place)[0]
        own: dict[str, Any] = {"trust_remote_code": False}
        model = transformers.AutoModel.from_pretrained(place, **own)
        # Words are given one by one, and byte-level tokenizers must know that each starts one.
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, add_prefix_space=True, **own)
    if model.config.is_encoder_decoder or not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"model.args.encoder: {source} must be an encoder such as BERT, with a fast tokenizer"
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"model.args.encoder: {source} lacks its tokenizer's files")
    if layers:
        if layers > (most := model.config.num_hidden_layers):
            raise ConfigError(f"model.args.layers: {source} has only {most}")
        config[model.config.attribute_map.get(_LAYERS, _LAYERS)] = layers
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"][:layers]
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    limits = [_LONGEST_WINDOW, tokenizer.model_max_length, positions - _RESERVED_POSITIONS]
    arguments = {
        "config": safe_config(config),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "unknown_piece": tokenizer.unk_token_id or 0,
        "window": min(limit for limit in limits if limit > 0),
    }
    return arguments, model.state_dict()


def count_pieces(arguments: Mapping[str, Any], sentences: Iterable[Sequence[str]]) -> list[int]:
    """Each sentence's length in pieces. Batches by count of words would be a third padding."""
    tokenizer = _tokenizer_of(arguments["tokenizer"])
    return [len(_encoded(tokenizer, tokens)) for tokens in sentences]


def _tokenizer_of(text: str) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # "[SEP]" in a text is text
    return tokenizer


def _encoded(tokenizer: Any, tokens: Sequence[str]) -> Any:
    texts = [token.encode(errors="replace").decode() for token in tokens]
    return tokenizer.encode(texts, is_pretokenized=True, add_special_tokens=False)


class HuggingFaceEncoder(nn.Module):
    """A token is the mean of its pieces. A long sentence is read in overlapping windows."""

    def __init__(
        self,
        config: Mapping[str, Any],
        tokenizer: str,
        unknown_piece: int,
        window: int,
        dropout: float,
    ) -> None:
        super().__init__()
        transformers = import_package("transformers")
        built = transformers.AutoConfig.for_model(**safe_config(config))
        self.pretrained = transformers.AutoModel.from_config(built, trust_remote_code=False).float()
        self.size: int = built.hidden_size
        self.dropout = nn.Dropout(dropout)
        self._tokenizer = _tokenizer_of(tokenizer)
        self._unknown, self._padding = unknown_piece, getattr(built, "pad_token_id", None) or 0
        framed = self._tokenizer.encode("a")
        inner = [place for place, owner in enumerate(framed.sequence_ids) if owner is not None]
        self._before, self._after = framed.ids[: inner[0]], framed.ids[inner[-1] + 1 :]
        self._room = window - len(self._before) - len(self._after)
        pair = self._tokenizer.encode("a", "a")
        owners = pair.sequence_ids
        self._between = pair.ids[inner[-1] + 1 : owners.index(1)]
        has_types = pair.type_ids[-1] == 1 and getattr(built, "type_vocab_size", 0) > 1
        self._separator = self._between[-1] if has_types and self._between else None
        self._exported: Callable[..., Tensor] | None = None

    def network(self) -> nn.Module:
        return _Network(self.pretrained, self._separator)

    def network_inputs(self, sentences: Sequence[Sequence[str]]) -> tuple[Tensor, Tensor]:
        pieces, lengths, _, _ = self._windows(sentences)
        (group,) = groups_of(lengths, torch.device("cpu"), is_whole=True)
        return self._padded(torch.tensor(pieces), group)

    def run_network_with(self, exported: Callable[..., Tensor]) -> None:
        self._exported, self.pretrained = exported, nn.Identity()  # which frees the weights

    def forward(self, sentences: Sequence[Sequence[str]]) -> Tensor:
        pieces, lengths, rows, starts = self._windows(sentences)
        device = torch.device("cpu") if self._exported else self.pretrained.device
        numbers, places, firsts = (torch.tensor(n, device=device) for n in (pieces, rows, starts))
        # Every rank must call a sharded layer equally often.
        is_whole = any(map(is_sharded, self.pretrained.parameters()))
        groups = groups_of(lengths, device, is_whole=is_whole)
        network = self._exported or self.network()
        states = unpadded(groups, [network(*self._padded(numbers, g)) for g in groups]).float()
        return self.dropout(nn.functional.embedding_bag(places, states, firsts, mode="mean"))  # type: ignore[no-any-return]

    def _padded(self, pieces: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        return pieces[group.rows].masked_fill(~group.mask, self._padding), group.mask.long()

    def _windows(self, sentences: Sequence[Sequence[str]]) -> tuple[list[int], ...]:
        pieces: list[int] = []  # of all windows, end to end
        lengths: list[int] = []
        rows: list[int] = []  # in `pieces`, of those that stand for the tokens
        starts: list[int] = []  # in `rows`, of each token
        for sentence in sentences:
            own: list[int] = []
            for token in self._pieces(sentence):
                starts.append(len(rows) + len(own))
                own += token
            for start, kept in windows_over(len(own), self._room):
                rows += [len(pieces) + len(self._before) + index - start for index in kept]
                window = [*self._before, *own[start : start + self._room], *self._after]
                pieces += window
                lengths.append(len(window))
        return pieces, lengths, rows, starts

    def _pieces(self, tokens: Sequence[str]) -> list[list[int]]:
        """A token that the tokenizer makes nothing of, such as a soft hyphen, is an unknown one."""
        encoded = _encoded(self._tokenizer, tokens)
        spelt: list[list[int]] = [[] for _ in tokens]
        for piece, token in zip(encoded.ids, encoded.word_ids, strict=True):
            spelt[token or 0].append(piece)
        if BETWEEN_TEXTS in tokens:
            spelt[tokens.index(BETWEEN_TEXTS)] = self._between
        return [pieces or [self._unknown] for pieces in spelt]


class _Network(nn.Module):
    """BERT is told which pieces are of a second text: those after the first `separator`."""

    def __init__(self, pretrained: nn.Module, separator: int | None) -> None:
        super().__init__()
        self.pretrained, self._separator = pretrained, separator

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self._separator is not None:
            ends = (input_ids == self._separator).long()
            inputs["token_type_ids"] = (ends.cumsum(1) - ends).clamp(max=1)
        return self.pretrained(**inputs)[0]  # type: ignore[no-any-return]


def windows_over(length: int, room: int) -> Iterator[tuple[int, range]]:
    """Each window's start, and the pieces that are taken from it: those away from its edges."""
    margin, done = room // 4, 0
    while done < length:
        start = max(0, min(done - margin, length - room))
        end = length if start + room >= length else start + room - margin
        yield start, range(done, end)
        done = end
