"""A model for which gradients are sent early, with ways to make that go wrong."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchbucket as tb
from torchbucket.train.step import _averaging


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 4, sparse=True)
        self.convolution = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.shared, self.idle = nn.Linear(12, 12), nn.Linear(1, 1)
        self.heads = nn.ModuleList(nn.Linear(12, 1) for _ in range(2))


def train(output, trouble, shape):
    """`shape` is the trouble that decides what is computed, so that one rank can do the same."""
    _averaging._BUCKET_BYTES, counts = 1, {"early": 0, "repeats": 0}
    flush, finish = _averaging.Averager.flush, _averaging.Averager.finish

    def counting_flush(self):
        counts["early"] += self._sent
        return flush(self)

    def counting_finish(self, reports):
        counts["repeats"] += bool(reports[0])
        finish(self, reports)

    _averaging.Averager.flush, _averaging.Averager.finish = counting_flush, counting_finish

    def run_out(gradient):
        if len(gradient) > 1 and dist.get_rank() == 1 and executor.step % 2:
            raise MemoryError

    def loss(model, batch):
        hidden = model.convolution(model.table(batch).reshape(-1, 2, 1, 2)).flatten(1)
        if trouble == "out of memory":
            hidden.register_hook(run_out)
        for _ in range(2):
            is_apart = trouble == "reentrant"
            hidden = (
                checkpoint(model.shared, hidden, use_reentrant=True)
                if is_apart
                else model.shared(hidden)
            )
        return model.heads[executor.step % 2 * (shape == "changing heads")](hidden).square().mean()

    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tasks = [tb.Task("t", train=torch.arange(16), loss=loss)]
    executor = tb.Executor(model, tasks, optimizer=optimizer, output=output, batch_size=4, epochs=2)
    executor.train()
    assert model.idle.weight.grad is None
    print({"weights": torch.cat([p.flatten() for p in model.parameters()]).tolist(), **counts})
