"""The model as one rank holds it: on its device, as a whole copy or sharded by FSDP2."""

from __future__ import annotations

import atexit
import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchbucket._errors import ConfigError, require_one_of
from torchbucket._util.collectives import RankGroup, connecting_ranks
from torchbucket._util.ranks import find_ranks
from torchbucket._util.seeds import seed_generators
from torchbucket._util.to_device import to_device
from torchbucket._util.versions import require_torch_for
from torchbucket.checkpoint import is_sharded
from torchbucket.train.step._averaging import Averager
from torchbucket.train.step._devices import Device

T = TypeVar("T")

_BROADCAST_BYTES = 64 << 20
_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def join_ranks(device: Device) -> RankGroup:
    """Start torch.distributed under torchrun, unless the script has."""
    if find_ranks().world_size == 1:
        return RankGroup(alone=True)
    if not dist.is_initialized():
        if not device.backend:
            raise ConfigError(f"the device {device.place} trains in one process only")
        with connecting_ranks() if device.backend == "gloo" else contextlib.nullcontext():
            dist.init_process_group(device.backend)
        atexit.register(_leave_ranks)
    return RankGroup()


def abandon_ranks() -> None:
    """After a failure. Leaving in good order would wait for ranks that are waiting for us."""
    atexit.unregister(_leave_ranks)


def _leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Replica:
    """
    Attributes:
        model: Without torch.compile's wrapper, which would put its name on all weights.
        is_lockstep: The model's own passes hold collectives, so all ranks must make equally many,
            and none can be tried again.
        replaced: By id, parameters that moving or sharding has swapped for others.
    """

    def __init__(
        self,
        model: nn.Module,
        device: Device,
        ranks: RankGroup,
        *,
        precision: str = "fp32",
        fsdp: bool = False,
    ) -> None:
        require_one_of(tuple(_PRECISIONS), precision=precision)
        if isinstance(model, DistributedDataParallel) or not isinstance(model, nn.Module):
            raise ConfigError(f"model must be a plain nn.Module, not {type(model).__name__}")
        self.model: nn.Module = getattr(model, "_orig_mod", model)
        self.device, self.ranks = device, ranks
        self.dtype = _PRECISIONS[precision]
        self._root: Callable[..., Any] = lambda function, *inputs: function(model, *inputs)
        self.averager: Averager | None = None
        self._watched: dict[str, bool] = {}
        before = dict(model.named_parameters())
        if not any(map(is_sharded, before.values())):
            if ranks.size > 1:
                _take_first_ranks_weights(model, device)
            if fsdp and ranks.size > 1:
                self._root = _shard(model, device, ranks)
            else:
                model.to(device.place)
        after = dict(model.named_parameters())
        self.replaced = {id(p): after[name] for name, p in before.items() if after[name] is not p}
        self.is_sharded = any(map(is_sharded, after.values()))
        has_collectives = any(isinstance(part, nn.SyncBatchNorm) for part in model.modules())
        self.is_lockstep = ranks.size > 1 and (self.is_sharded or has_collectives)
        self._has_rnn_dropout = any(
            isinstance(part, nn.RNNBase) and part.num_layers > 1 and part.dropout > 0
            for part in model.modules()
        )
        self._card_seed: int | None = None
        self._trainable_at_first = self.trainable()

    def seed_step(self, seed: int) -> None:
        """Seed the random numbers of one step of training.

        After each seeding of a card, cuDNN rebuilds the state of the dropout between an RNN's
        layers, which is slow. That state cannot be saved, so an exact resume has to pay for this.
        An exact resume needs deterministic kernels too; where they are not asked for, such a
        model's card is seeded only if something else, such as validation, has seeded it since.
        """
        device, cudnn = self.device, torch.backends.cudnn
        if not (self._has_rnn_dropout and device.place.type == "cuda" and cudnn.enabled):
            device.seed(seed)
            return
        is_exact = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        if is_exact or device.module.initial_seed() != self._card_seed:
            device.seed(seed)
            self._card_seed = device.module.initial_seed()
        else:
            seed_generators(seed)

    def call(self, function: Callable[[Any, Any], T], data: Any) -> T:
        """`function(model, data)`, on the device and in its precision."""
        data = to_device(data, self.device.place)
        if self.dtype is None:
            return self._root(function, data)  # type: ignore[no-any-return]
        with torch.autocast(self.device.place.type, self.dtype):
            return self._root(function, data)  # type: ignore[no-any-return]

    def trainable(self) -> dict[str, bool]:
        return {name: value.requires_grad for name, value in self.model.named_parameters()}

    def in_evaluation_mode(self) -> list[str]:
        """The names of those modules; the whole model's is empty."""
        return [name for name, part in self.model.named_modules() if not part.training]

    def set_modes(self, in_evaluation_mode: Collection[str]) -> None:
        names = set(in_evaluation_mode)
        self.model.train("" not in names)  # a model's own method may do more than set flags
        for name, part in self.model.named_modules():
            part.training = name not in names

    def flags(self) -> dict[str, Any]:
        """What callbacks have frozen, thawed or put in evaluation mode."""
        changed = dict(sorted(self.trainable().items() - self._trainable_at_first.items()))
        return {"trainable": changed, "in_evaluation_mode": self.in_evaluation_mode()}

    def load_flags(self, flags: Mapping[str, Any]) -> None:
        trainable = self._trainable_at_first | flags["trainable"]
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(trainable.get(name, True))
        self.set_modes(flags.get("in_evaluation_mode", ()))

    def watch_gradients(self) -> None:
        """Call this before training, and whenever parameters may have been frozen or thawed."""
        if self.ranks.size > 1 and not self.is_sharded and self.trainable() != self._watched:
            self.averager, self._watched = Averager(self.model), self.trainable()

    def share_buffers(self) -> None:
        """Give every rank rank 0's, such as BatchNorm's statistics."""
        if self.ranks.size > 1 and (buffers := list(self.model.buffers())):
            dist._broadcast_coalesced(dist.group.WORLD, buffers, _BROADCAST_BYTES, 0)  # type: ignore[attr-defined, arg-type]

    def reshard(self) -> None:
        """Without a backward pass, FSDP2 leaves some weights gathered."""
        if self.is_sharded:
            for part in (self._root if isinstance(self._root, nn.Module) else self.model).modules():
                getattr(part, "reshard", lambda: None)()

    def whole_weights(self) -> dict[str, Any]:
        """The state dict on the CPU. Every rank must call this, and only rank 0 gets it."""
        weights = self.model.state_dict()
        copies: dict[Any, Tensor] = {}
        for name, value in weights.items():
            if isinstance(value, Tensor) and is_sharded(value):
                value = value.full_tensor()  # type: ignore[attr-defined]
                weights[name] = None if self.ranks.rank else value.cpu()
            elif isinstance(value, Tensor) and not self.ranks.rank:
                key = value.data_ptr() or name, value.shape, value.stride()  # ties stay ties
                weights[name] = (
                    copies[key] if key in copies else copies.setdefault(key, value.cpu())
                )
        return {} if self.ranks.rank else weights

    def load_weights(self, weights: Mapping[str, Any], *, strict: bool = True) -> None:
        if self.is_sharded:
            present = self.model.state_dict()
            weights = {
                name: sharded_like(present.get(name), value) for name, value in weights.items()
            }
        self.model.load_state_dict(weights, strict=strict)


def sharded_like(present: Any, value: Any) -> Any:
    """Of a whole `value`, this rank's shard, if `present` is sharded and has the same shape."""
    is_whole = isinstance(value, Tensor) and not is_sharded(value)
    if not (is_whole and is_sharded(present) and present.shape == value.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, present.device_mesh, present.placements)


class _Root(nn.Module):
    """FSDP2 gathers weights around a `forward`, so a task's whole function is made one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[Any, Any], T], data: Any) -> T:
        return function(self.model, data)


def _take_first_ranks_weights(model: nn.Module, device: Device) -> None:
    """One at a time, since a model that is to be sharded may not fit on the device."""
    for value in model.state_dict().values():
        if isinstance(value, Tensor):
            dist.broadcast(shared := value.to(device.place).contiguous(), 0)
            value.copy_(shared)


def _shard(model: nn.Module, device: Device, ranks: RankGroup) -> nn.Module:
    require_torch_for("fsdp")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.place.type, (ranks.size,))
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for block in _blocks(model):
        if all(uses[id(parameter)] == 1 for parameter in block.parameters()):  # none is tied
            fully_shard(block, mesh=mesh)
    fully_shard(root := _Root(model), mesh=mesh)
    return root


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The layers of a deep model, innermost first: members of a list that have parts."""
    found = []
    for child in module.children():
        found += _blocks(child)
        is_layer = list(child.children()) and type(child).forward is not nn.Module.forward
        if isinstance(module, nn.ModuleList | nn.Sequential) and is_layer:
            found.append(child)
    return found
