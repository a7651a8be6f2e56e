"""Making DDP add up gradients in the same order in every step."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def settle_buckets(model: Any) -> None:
    """Have DDP regroup its gradients now. Every rank must call this.

    It would do so after the first step of each start. With three or more ranks the grouping decides
    the order of the sum, so a resumed run would differ in the last bits. The grouping made here
    overlaps less with the backward pass, so GPUs, which do not repeat bits anyway, keep DDP's.
    """
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, DistributedDataParallel) and model.device_type == "cpu":
        is_pending = not (model._has_rebuilt_buckets or model.static_graph)
        if is_pending and dist.get_world_size(model.process_group) > 2:
            model.reducer._push_all_rebuilt_params()
            model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
