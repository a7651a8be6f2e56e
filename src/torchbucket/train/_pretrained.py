"""Starting from weights that were trained elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError, NotFoundError
from torchbucket._util.progress import first_few, say
from torchbucket.checkpoint import is_sharded, load
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train._changes import checksum_of
from torchbucket.train.export._deployment import read_deployment
from torchbucket.train.export._run_weights import Which, read_saved, require_which
from torchbucket.train.step._parallel import Replica

Weights = dict[str, Tensor]
Classes = Mapping[str, Sequence[str]]  # by task

_WRAPPERS = ("objects", "model", "state_dict", "model_state_dict", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")  # of DDP, torch.compile and Lightning
_IN_FOLDERS = ("model.safetensors", "model.pt", "pytorch_model.bin")


class Pretrained:
    """
    Attributes:
        record: What the run began with, for its checkpoints. It is empty if that is not known.
    """

    def __init__(
        self, uri: Uri | None, which: Which, classes: Classes, config: StoreConfig | None
    ) -> None:
        require_which(which, "pretrained_checkpoint")
        if which is not None and not uri:
            raise ConfigError("pretrained_checkpoint needs pretrained, the output of a run")
        self._place = str(storage.parse_uri(uri)) if uri else ""
        self._which, self._classes, self._config = which, classes, config
        self.name = self._place.rstrip("/") + ("" if which in (None, "best") else f" at {which}")
        self.record: dict[str, str] = {}

    def load_into(self, replica: Replica) -> str:
        """Load every tensor that fits, say what stays as it was, and return their checksum."""
        if not self._place:
            return ""
        present, results = replica.model.state_dict(), []
        replica.ranks.each(lambda: results.append(self._read()))
        found, classes = results[0]
        renamed = {_own_name(name, present): value for name, value in found.items()}
        renamed |= _by_class(renamed, present, classes, self._classes)
        fitting = {
            name: value
            for name, value in renamed.items()
            if getattr(present.get(name), "shape", None) == value.shape
        }
        if not fitting:
            raise DataError(
                f"no weights in {self.name} fit the model: it has {first_few(found)}, and the "
                f"model has {first_few(present)}"
            )
        replica.load_weights(fitting, strict=False)
        rest = [name for name in present if name not in fitting]
        untouched = f"; not in it, or of another shape: {first_few(rest)}" if rest else ""
        say(f"Starting from {len(fitting):,} of {len(present):,} tensors in {self.name}{untouched}")
        return checksum_of(found)

    def start(self, replica: Replica) -> None:
        if not self.record:
            self.record = {"name": self.name, "checksum": self.load_into(replica)}

    def compare(self, output: str, is_finished: bool) -> None:
        """With `record`, after a resume. A platform may stage one file under many names.

        Raises:
            DataError: The run is finished, and began with other weights.
        """
        if not self.record or self.record["name"] == self.name:
            return
        change = (
            f"pretrained was {self.record['name'] or 'unset'}, and is now {self.name or 'unset'}"
        )
        if not is_finished:
            return say(f"{change}. The run goes on from its own checkpoint, and does not use that")
        if not self._place or checksum_of(self._read()[0]) != self.record["checksum"]:
            raise DataError(
                f"{change}, but the run in {output} is finished. Choose another output to start "
                "from the new weights. To go on with the old run, pass --allow-change pretrained, "
                "or allow_changes=['pretrained'] in Python"
            )

    def _read(self) -> tuple[Weights, Classes]:
        place, config = self._place, self._config
        if place.endswith("/") or not self._is_file(place):
            has_weights = self._is_file(storage.as_folder(place) + _IN_FOLDERS[0])
            is_run = self._which is not None or not has_weights
            is_run = is_run or self._is_file(f"{storage.as_folder(place)}run.json")
            if is_run and (saved := read_saved(place, self._which, config)):
                return _weights_in(saved.state, place), (saved.document or {}).get("classes", {})
            files = (storage.as_folder(place) + name for name in _IN_FOLDERS)
            place = next(filter(self._is_file, files), "")
        if not place:
            raise NotFoundError(
                f"{self._place} is no file of weights, no folder with {_IN_FOLDERS[0]}, and no run "
                "with a checkpoint"
            )
        if self._which not in (None, "best"):
            raise ConfigError(f"{self._place} has no checkpoints, so it has no {self._which!r}")
        if place.endswith(".safetensors"):
            try:
                document, weights = read_deployment(place, config)
                return weights, document["classes"]
            except DataError:  # plain weights
                pass
        return _weights_in(load(place, map_location="cpu", config=config), place), {}

    def _is_file(self, uri: str) -> bool:
        store, key = storage.connect(uri, self._config)
        try:
            storage.run(store.head, key)
        except NotFoundError:
            return False
        return True


def _weights_in(state: Any, place: str) -> Weights:
    for name in _WRAPPERS:
        if isinstance(state, Mapping) and isinstance(state.get(name), Mapping):
            state = state[name]
    if not isinstance(state, Mapping):
        raise DataError(f"{place} holds a {type(state).__name__}, not a dict of weights")
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}


def _own_name(name: str, present: Mapping[str, Any]) -> str:
    while name not in present and name.startswith(_PREFIXES):
        name = name.partition(".")[2]
    return name


def _by_class(found: Weights, present: Mapping[str, Any], old: Classes, new: Classes) -> Weights:
    """The last layers, with the row of each old class moved to where that class is now."""
    moved: Weights = {}
    for task, before, after in _changed_heads(old, new):
        names = [
            name
            for name, value in present.items()
            if name in found and name not in moved and value.shape[1:] == found[name].shape[1:]
            and (found[name].shape[:1], value.shape[:1]) == ((len(before),), (len(after),))
        ]  # fmt: skip
        names = [name for name in names if task in name.split(".")] or names
        if len(before) == len(after):  # then a hidden layer may be of that size too
            names = [n for n in names if n.rpartition(".")[0] == names[-1].rpartition(".")[0]]
        row_of = {label: row for row, label in enumerate(before)}
        pairs = [(row, row_of[label]) for row, label in enumerate(after) if label in row_of]
        for name in names:
            own = present[name].full_tensor() if is_sharded(present[name]) else present[name]
            moved[name] = rows = own.detach().to("cpu", found[name].dtype, copy=True)
            rows[[row for row, _ in pairs]] = found[name][[row for _, row in pairs]]
        if names:
            fresh = [label[-1] for label in after if label not in row_of]
            told = f"; new: {first_few(fresh)}" if fresh else ""
            say(f"{len(pairs):,} of the {len(after):,} classes keep their weights{told}")
    return moved


def _changed_heads(old: Classes, new: Classes) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """A model has one last layer for all tasks' classes, or one for each task."""
    if len(old) == len(new) == 1:  # its name does not matter
        old = dict(zip(new, old.values(), strict=True))
    groups = [("", list(old), list(new))] + [
        (t, [t], [t]) for t in new if t in old and len(new) > 1
    ]
    for task, *sides in groups:
        before, after = (
            [(name, label) for name in names for label in classes[name] or ()]
            for names, classes in zip(sides, (old, new), strict=True)
        )
        if before and after and before != after:
            yield task, before, after
