"""A copy of a state that training cannot change, and a check that it will load again."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchbucket._errors import ConfigError
from torchbucket.checkpoint.layouts._sharded_states import is_sharded
from torchbucket.checkpoint.layouts._torch_file import refused_type


class Snapshots:
    """Keeps its buffers from one snapshot to the next: fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[int, list[Tensor]] = {}

    @property
    def size(self) -> int:
        return sum(size * len(buffers) for size, buffers in self._buffers.items())

    def take(self, state: Any) -> Any:
        """Copy `state` to the CPU. This overwrites the snapshot before it."""
        spare, self._buffers = self._buffers, {}
        copies: dict[tuple[Any, ...], Tensor] = {}

        def buffer_of(size: int) -> Tensor:
            buffer = spare[size].pop() if spare.get(size) else _bytes(size, "cpu")
            self._buffers.setdefault(size, []).append(buffer)
            return buffer

        def by_storage(tensor: Tensor) -> Tensor:
            """Tied weights and views stay tied."""
            storage = tensor.untyped_storage()
            if (key := (tensor.device, storage.data_ptr())) not in copies:
                whole = _bytes(0, tensor.device).set_(storage)
                copies[key] = buffer_of(storage.nbytes()).copy_(whole)
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            result = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return result.set_(copies[key].untyped_storage(), *place)

        def by_value(tensor: Tensor) -> Tensor:
            """The device undoes its own layout. Tied weights stay tied, but other views do not."""
            address = tensor.data_ptr() or id(tensor)  # a lazy device has none
            key = tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()
            if key not in copies:
                buffer = buffer_of(tensor.numel() * tensor.element_size())
                copies[key] = buffer.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
            return copies[key].detach()

        def copy_of(tensor: Tensor) -> Tensor:
            if is_sharded(tensor):
                spec = tensor._spec  # type: ignore[attr-defined]
                local = copy_of(tensor.to_local().detach())  # type: ignore[attr-defined]
                return type(tensor)(local, spec, requires_grad=False)  # type: ignore[call-overload, no-any-return]
            if not _is_plain(tensor):
                return tensor.detach().to("meta" if tensor.is_meta else "cpu", copy=True)
            result = by_storage(tensor) if _has_plain_storage(tensor) else by_value(tensor)
            if type(tensor) is torch.nn.Parameter:
                return torch.nn.Parameter(result, tensor.requires_grad)
            return result.requires_grad_() if tensor.requires_grad else result

        return map_tensors(state, copy_of)


def require_loadable(state: Any) -> None:
    """Refuse now what `weights_only` would refuse on the day that it is needed."""
    if not (problem := _problem_in(state)):
        return
    path = "state"
    while isinstance(state, Mapping | list | tuple):
        members = state.items() if isinstance(state, Mapping) else enumerate(state)
        culprit = next(((key, value) for key, value in members if _problem_in(value)), None)
        if culprit is None:
            break
        path, state = f"{path}[{culprit[0]!r}]", culprit[1]
    raise ConfigError(
        f"{path} is a {type(state).__module__}.{type(state).__name__}, which could not be loaded "
        f"again ({problem}). Save plain data instead: float(x) for a NumPy scalar, "
        "torch.as_tensor(x) for an array, vars(x) for a Namespace, str(x) for a Path. For a class "
        "that you trust, call torch.serialization.add_safe_globals (PyTorch 2.4) before saving "
        "and loading"
    )


def map_tensors(state: Any, function: Callable[[Tensor], Any]) -> Any:
    """Copy `state` deeply, with each tensor replaced. Pickle finds them wherever they are."""
    replaced: dict[int, tuple[Tensor, Any]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return None
            if id(value) not in replaced:
                replaced[id(value)] = value, function(value)
            return id(value)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: int) -> Any:
            return replaced[reference][1]

    try:
        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(state)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(f"the state cannot be saved: {error}") from error
    file.seek(0)
    try:
        return Unpickler(file).load()
    finally:
        replaced.clear()  # the classes above live until a collection, and must not hold tensors


def _problem_in(state: Any) -> str | None:
    stand_in = torch.empty(0, device="cpu")
    skeleton = map_tensors(state, lambda t: stand_in if _is_plain(t) or is_sharded(t) else t)
    torch.save(skeleton, file := io.BytesIO())
    file.seek(0)
    try:
        torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        return f"weights_only refuses {refused_type(error) or 'it'}"
    return None


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return not (is_special or tensor.is_meta) and tensor.numel() > 0


def _has_plain_storage(tensor: Tensor) -> bool:
    """Whether its strides describe its bytes. Ascend, for one, may hold weights in tiles."""
    return tensor.device.type in ("cpu", "cuda")


def _bytes(size: int, device: torch.device | str) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)
