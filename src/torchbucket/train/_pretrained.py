"""Starting from weights that were trained elsewhere."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchbucket import storage
from torchbucket._errors import DataError, NotFoundError
from torchbucket._util.progress import say
from torchbucket.checkpoint import load
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train.step._parallel import Replica

_WRAPPERS = ("model", "state_dict", "model_state_dict", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")  # of DDP, torch.compile and Lightning
_IN_FOLDERS = ("model.safetensors", "model.pt", "pytorch_model.bin")


def load_pretrained(replica: Replica, uri: Uri, config: StoreConfig | None) -> None:
    """Load every tensor whose name and shape fit, and say what stays as it was."""
    present = replica.model.state_dict()
    fitting: dict[str, Tensor] = {}

    def read() -> None:
        found = _read(uri, config)
        for name, value in found.items():
            while name not in present and name.startswith(_PREFIXES):
                name = name.partition(".")[2]
            if name in present and getattr(present[name], "shape", None) == value.shape:
                fitting[name] = value
        if not fitting:
            raise DataError(
                f"no weights in {uri} fit the model: it has {_some(found)}, and the model has "
                f"{_some(present)}"
            )

    replica.ranks.each(read)
    replica.load_weights(fitting, strict=False)
    rest = [name for name in present if name not in fitting]
    untouched = f"; not in it, or of another shape: {_some(rest)}" if rest else ""
    say(f"Starting from {len(fitting):,} of {len(present):,} tensors in {uri}{untouched}")


def _read(uri: Uri, config: StoreConfig | None) -> dict[str, Tensor]:
    place = str(storage.parse_uri(uri))
    candidates = [place] * (not place.endswith("/"))
    for candidate in candidates + [storage.as_folder(place) + name for name in _IN_FOLDERS]:
        store, key = storage.connect(candidate, config)
        try:
            storage.run(store.head, key)
        except NotFoundError:
            continue
        state: Any = load(candidate, map_location="cpu", config=config)
        for name in _WRAPPERS:
            if isinstance(state, Mapping) and isinstance(state.get(name), Mapping):
                state = state[name]
        if not isinstance(state, Mapping):
            raise DataError(f"{candidate} holds a {type(state).__name__}, not a dict of weights")
        return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}
    raise NotFoundError(f"{place} is no file of weights, nor a folder with {_IN_FOLDERS[0]}")


def _some(names: Any) -> str:
    return ", ".join(list(names)[:6]) + f" and {len(names) - 6:,} more" * (len(names) > 6)
