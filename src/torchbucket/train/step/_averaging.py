"""Averaging gradients over the ranks while the backward pass is still running.

DDP does this too, but then no rank can repeat a pass after running out of memory. Here every rank
sends each bucket exactly once in a step, in one order, whatever happens to its own passes. A rank
whose gradients changed after it sent them says so when the ranks meet, and then all send again.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_BUCKET_BYTES = 25 << 20


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.work: Any = None
        self.flat = parameters[0].new_empty(sum(p.numel() for p in parameters))
        parts = zip(
            torch.split(self.flat, [p.numel() for p in parameters]), parameters, strict=True
        )
        # With each parameter's own strides, which fused optimizers need of its gradient.
        self.views = [part.as_strided(p.shape, _dense_strides(p)) for part, p in parts]

    def send(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                torch.div(parameter.grad, dist.get_world_size(), out=view)
        self.work = dist.all_reduce(self.flat, async_op=True)


class Averager:
    """Each step calls `begin`, `watch` before its last backward pass, `flush` and `finish`."""

    def __init__(self, model: nn.Module) -> None:
        tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {m.weight: None for m in tables if m.sparse and m.weight.requires_grad}
        trained: list[Any] = [
            p for p in model.parameters() if p.requires_grad and p not in self._sparse
        ]
        self._buckets = _in_buckets(trained[::-1])  # about the order in which gradients come
        self._parameters = [*trained, *self._sparse]
        self._bucket_of = {p: n for n, b in enumerate(self._buckets) for p in b.parameters}
        # By task: the parameters that its last step used, or None if sending early was in vain.
        self._used: dict[str, set[Tensor] | None] = {}
        self._awaited: list[set[Tensor]] = []
        # On the CPU, the last step's own gradients go one by one as new ones come. Freed together,
        # their memory would go back to the system, and its page faults cost a tenth of a step.
        self._replaced: dict[Tensor, Tensor | None] = {}
        self._task, self._sent, self._is_stale, self._was_repeated = "", 0, False, False
        if hasattr(Tensor, "register_post_accumulate_grad_hook"):  # from PyTorch 2.1
            for parameter in trained:
                hook = parameter.register_post_accumulate_grad_hook(
                    partial(_note, weakref.ref(self))
                )
                weakref.finalize(self, hook.remove)

    @property
    def report_length(self) -> int:
        return 1 + len(self._parameters)

    def begin(self, task: str) -> None:
        """Also before each repeat of a step's passes."""
        self._task, self._awaited = task, []
        self._is_stale = self._was_repeated = self._sent > 0

    def watch(self) -> None:
        """Send each bucket as soon as the coming backward pass is done with it."""
        if (used := self._used.get(self._task, self._bucket_of.keys())) is not None:
            self._awaited = [used & set(bucket.parameters) for bucket in self._buckets]

    @torch.no_grad()
    def flush(self) -> list[bool]:
        """Send the rest, even after a failure. Returns a report for the ranks to add up."""
        self._awaited = []
        for bucket in self._buckets[self._sent :]:
            bucket.send()
        self._sent = 0
        return [self._is_stale, *(parameter.grad is not None for parameter in self._parameters)]

    @torch.no_grad()
    def finish(self, reports: Sequence[float]) -> None:
        """Put the averages in place. A parameter that no rank used keeps having no gradient."""
        own = {parameter for parameter in self._parameters if parameter.grad is not None}
        used = {p for p, count in zip(self._parameters, reports[1:], strict=True) if count}
        earlier = self._used.get(self._task, set(self._bucket_of))
        # Stale though nothing was unforeseen: its gradients come in several parts.
        is_hopeless = earlier is None or (
            self._is_stale and not self._was_repeated and own <= earlier
        )
        self._replaced = {p: p.grad for p in own if p.is_cpu}
        if own:
            self._used[self._task] = None if is_hopeless else own
        for bucket in self._buckets if reports[0] else ():
            bucket.work.wait()
            bucket.send()
        for bucket in self._buckets:
            bucket.work.wait()
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                parameter.grad = view if parameter in used else None
        for table in filter(used.__contains__, self._sparse):
            if table.grad is None:
                indices = table.new_empty((1, 0), dtype=torch.int64)
                table.grad = torch.sparse_coo_tensor(indices, table[:0], table.shape)
            dist.all_reduce(table.grad.div_(dist.get_world_size()))

    @torch.no_grad()
    def _note_gradient(self, parameter: Tensor) -> None:
        self._replaced.pop(parameter, None)
        if not self._awaited:
            return
        self._is_stale |= self._bucket_of[parameter] < self._sent
        self._awaited[self._bucket_of[parameter]].discard(parameter)
        while self._sent < len(self._buckets) and not self._awaited[self._sent]:
            self._buckets[self._sent].send()
            self._sent += 1


def _note(averager: weakref.ref[Averager], parameter: Tensor) -> None:
    if alive := averager():
        alive._note_gradient(parameter)


def _in_buckets(parameters: list[Tensor]) -> list[_Bucket]:
    groups: list[list[Tensor]] = []
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        group, size = filling.get(kind := (parameter.dtype, parameter.device), ([], _BUCKET_BYTES))
        if size >= _BUCKET_BYTES:
            groups.append(group := [])
            size = 0
        group.append(parameter)
        filling[kind] = group, size + parameter.numel() * parameter.element_size()
    return list(map(_Bucket, groups))


def _dense_strides(parameter: Tensor) -> tuple[int, ...]:
    return torch.empty_like(parameter, device="meta").stride()
