"""A copy of a state that training cannot change, and writing a file from that copy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchbucket import storage
from torchbucket.checkpoint._arena import Arena
from torchbucket.checkpoint._background import Background
from torchbucket.checkpoint._record import FileSum
from torchbucket.checkpoint._sharing import Sharing
from torchbucket.checkpoint._state_tensors import StateTensors, is_plain
from torchbucket.checkpoint.layouts._sharded_states import is_sharded
from torchbucket.checkpoint.layouts._torch_pieces import piece_of
from torchbucket.storage import Piece, Sent, Store, Upload

Share = Callable[[int], range]  # from the size of a copy, the part of it that is wanted

_ALIGNMENT = 64


class Snapshots:
    """Keeps its memory from one snapshot to the next: fresh memory costs more than the copy.

    Without `may_share`, that memory is this process's alone.
    """

    def __init__(self, *, may_share: bool = True) -> None:
        self._may_share, self.size = may_share, 0
        self._own = Arena(may_share)
        self._preparing: Background | None = None

    def prepare(self, state: Any, share: Share = range) -> None:
        """Have the memory for such a state made ready in the background."""
        arena, layout = self._arena, _Layout(StateTensors(state).tensors)
        if span := share(layout.size):
            size, gpu = layout.size, layout.gpu

            def work() -> None:
                with torch.cuda.device(gpu) if gpu else contextlib.nullcontext():
                    arena.make_ready(span, pin=bool(gpu))

            arena.reserve(size)
            self._preparing = Background(work, "preparing for a checkpoint")

    def take(self, state: Any) -> Any:
        """Copy `state` to the CPU. This overwrites the snapshot before it."""
        found = StateTensors(state)
        layout = self._copy(found.tensors, range)
        copies = {key: self._own.bytes_at(span) for key, (span, _) in layout.spans.items()}

        def copy_of(tensor: Tensor) -> Tensor:
            if is_sharded(tensor):
                spec, local = tensor._spec, copy_of(_local(tensor)).detach()  # type: ignore[attr-defined]
                return type(tensor)(local, spec, requires_grad=False)  # type: ignore[call-overload, no-any-return]
            if not is_plain(tensor):
                return tensor.detach().to("meta" if tensor.is_meta else "cpu", copy=True)
            data = copies[_key_of(tensor)]
            if _has_plain_storage(tensor):
                place = tensor.storage_offset(), tensor.shape, tensor.stride()
                result = torch.empty(0, dtype=tensor.dtype, device="cpu")
                result.set_(data.untyped_storage(), *place)
            else:
                result = data.view(tensor.dtype).view(tensor.shape)
            if type(tensor) is torch.nn.Parameter:
                return torch.nn.Parameter(result, tensor.requires_grad)
            return result.requires_grad_() if tensor.requires_grad else result

        try:
            return found.replaced(copy_of)
        finally:
            copies.clear()  # `copy_of` refers to itself, and would hold them until a collection

    def help_with(self, state: Any, sharing: Sharing, store: Store) -> Callable[[], bool] | None:
        """Copy this rank's share of `state` now, and return how to send it."""
        layout = self._copy(StateTensors(state).tensors, sharing.own_share)
        helper = self._own.helper
        if helper is None or not sharing.own_share(layout.size):
            return None
        return lambda: sharing.follow(helper, store)

    def piece_of(self, data: Tensor) -> Piece:
        """For bytes of the latest snapshot."""
        span = self._own.span_of(data)
        return Piece(len(span), span) if span else piece_of(data)

    def write(
        self, store: Store, key: str, pieces: Sequence[Piece], sharing: Sharing | None = None
    ) -> FileSum:
        helper = self._own.helper

        def send(upload: Upload, part_size: int) -> list[Sent]:
            assert helper
            parts = helper.plan(pieces, part_size)
            if sharing:
                return sharing.lead(helper, store, upload, parts, self.size)
            return helper.send(store, upload, parts)

        memory = self._own.view
        crc32s = storage.write_pieces(
            store, key, pieces, memory=memory, send=send if helper else None
        )
        packed = b"".join(crc32.to_bytes(4, "big") for crc32 in crc32s)
        return FileSum(sum(piece.size for piece in pieces), packed)

    @property
    def _arena(self) -> Arena:
        """A forked child must not write to its parent's."""
        if self._preparing:
            self._preparing.wait()
        if self._own.pid != os.getpid():
            self._own = Arena(self._may_share)
        return self._own

    def _copy(self, tensors: list[Tensor], share: Share) -> _Layout:
        arena, layout = self._arena, _Layout(tensors)
        self.size = layout.size
        if not (wanted := share(layout.size)):
            return layout
        arena.reserve(layout.size)
        arena.make_ready(wanted, pin=bool(layout.gpu))
        for span, tensor in layout.spans.values():
            if not (own := range(max(span.start, wanted.start), min(span.stop, wanted.stop))):
                continue
            if _has_plain_storage(tensor):
                whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
                whole.set_(tensor.untyped_storage())
                arena.bytes_at(own).copy_(whole[own.start - span.start : own.stop - span.start])
            else:  # the device undoes its own layout
                arena.bytes_at(span).view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        return layout


class _Layout:
    """Where each tensor's bytes go. Ranks that hold the same tensors get the same places."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.spans: dict[tuple[Any, ...], tuple[range, Tensor]] = {}
        self.size, self.gpu = 0, None
        for tensor in filter(is_plain, (_local(t) if is_sharded(t) else t for t in tensors)):
            if (key := _key_of(tensor)) not in self.spans:
                size = tensor.numel() * tensor.element_size()
                size = tensor.untyped_storage().nbytes() if _has_plain_storage(tensor) else size
                self.spans[key] = range(self.size, self.size + size), tensor
                self.size += size + -size % _ALIGNMENT
                self.gpu = self.gpu or (tensor.device if tensor.is_cuda else None)


def _key_of(tensor: Tensor) -> tuple[Any, ...]:
    """Tied weights stay tied. So do other views, where the storage is copied."""
    if _has_plain_storage(tensor):
        storage = tensor.untyped_storage()
        return tensor.device, storage.data_ptr(), storage.nbytes()
    address = tensor.data_ptr() or id(tensor)  # a lazy device has none
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()


def _local(tensor: Any) -> Tensor:
    return tensor._local_tensor  # type: ignore[no-any-return]


def _has_plain_storage(tensor: Tensor) -> bool:
    """Whether its strides describe its bytes. Ascend, for one, may hold weights in tiles."""
    return tensor.device.type in ("cpu", "cuda")
