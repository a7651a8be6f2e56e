"""Jobs for the fault campaign.

Each sets up its inputs and returns a function that does the work and checks the result. That is
called under trouble, and once more afterwards, when it must finish whatever was left.
"""

import hashlib
import itertools

import torch
from torch import nn

import torchbucket as tb
from archives import tarred, zipped
from campaign.troubles import other_version
from support import MIB, objects_under, tree_of


def digest(item):
    return hashlib.md5(item.read()).hexdigest()


def files(world, count=40, large=0):
    sizes = [world.random.randrange(1, 60_000) for _ in range(count)] + [large] * bool(large)
    return {f"{n % 3}/{n:03}.bin": world.random.randbytes(size) for n, size in enumerate(sizes)}


def store(world, objects):
    world.inputs |= objects
    world.server.put(objects)


def is_some_version(found, data):
    """The replaced object is as good as the old one, if it is what the job first saw."""
    return found in (data, other_version(data))


def assert_digests(found, contents):
    versions = {
        hashlib.md5(version).hexdigest(): data
        for data in contents
        for version in (data, other_version(data))
    }
    assert sorted(versions[each] for each in found) == sorted(contents)


def epoch(dataset, workers, **options):
    loader = tb.Loader(dataset, 8, shuffle=True, num_workers=workers, collate_fn=list, **options)
    return [sample for batch in loader for sample in batch]


def reading(world, root):
    plain, members = files(world, large=17 * MIB), files(world)
    lines = [world.random.randbytes(500).hex().encode() for _ in range(2000)]
    pack = world.random.choice([tarred, zipped])
    store(world, {f"d/{name}": data for name, data in plain.items()})
    world.server.put({"archive": pack(members), "lines": b"\n".join(lines)})
    options, workers = {"transform": digest, "config": world.config}, world.random.randrange(3)

    def work():
        dataset = tb.ObjectDataset.from_prefix(f"{root}d", **options)
        assert_digests(epoch(dataset, workers), plain.values())
        dataset = tb.ObjectDataset.from_archive(f"{root}archive", by_stem=False, **options)
        assert_digests(epoch(dataset, workers, block_size=4), members.values())
        dataset = tb.ObjectDataset.from_lines(f"{root}lines", **options)
        assert_digests(epoch(dataset, 0, block_size=200), lines)

    return work


def content(item):
    return item.read()


def caching(world, root):
    plain, workers = files(world, 100), world.random.randrange(3)
    store(world, {f"d/{name}": data for name, data in plain.items()})

    def work():
        dataset = tb.ObjectDataset.from_prefix(f"{root}d", transform=content, config=world.config)
        cached = tb.CachedDataset(dataset, world.disk / "cache", min_free_bytes=0)
        for _ in range(2):
            found = [hashlib.md5(data).hexdigest() for data in epoch(cached, workers)]
            assert_digests(found, plain.values())

    return work


def copying(world, root):
    plain, folder = files(world, large=12 * MIB), world.disk / "copy"
    store(world, {f"d/{name}": data for name, data in plain.items()})

    def work():
        try:
            tb.copy(f"{root}d", folder, config=world.config)
            tb.copy(folder, f"{root}up", config=world.config)
            tb.copy(f"{root}up", f"{root}within", config=world.config)
        finally:
            trees = [tree_of(folder), *(objects_under(world.server, p) for p in ("up/", "within/"))]
            for tree in trees:  # also after a failure, whatever has its name is whole
                assert all(is_some_version(data, plain[name]) for name, data in tree.items())
        assert all(tree.keys() == plain.keys() for tree in trees)

    return work


def checkpointing(world, root):
    steps, saved = itertools.count(1), [0]
    place = world.random.choice([f"{root}run", f"{root}run", world.disk / "run"])

    def state(step):
        return {"weights": torch.full((3 * MIB,), float(step))}

    tb.Checkpoints(place, config=world.config).save(0, state(0))
    tb.save(state(-1), world.disk / "plain.pt")
    store(world, {"plain.pt": (world.disk / "plain.pt").read_bytes()})

    def work():
        runs = tb.Checkpoints(place, keep=2, config=world.config)
        for step in itertools.islice(steps, 3):
            latest = runs.load()
            assert latest.step >= saved[-1]
            assert torch.equal(latest.state["weights"], state(latest.step)["weights"])
            runs.save(step, state(step))
            runs.wait()
            saved.append(step)
        assert runs.steps()[-2:] == saved[-2:]
        assert tb.load(f"{root}plain.pt", config=world.config)["weights"].eq(-1).all()

    return work


def features(item):
    return torch.tensor(list(item.read()[:4])) / 255 + torch.rand(4), item.label


def training(world, root):
    store(world, {f"d/{n % 3}/{n}": world.random.randbytes(9) for n in range(30)})
    workers = world.random.randrange(3)

    def train(output):
        data = tb.ObjectDataset.from_prefix(f"{root}d", transform=features, config=world.config)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
        parts = data.split(len(data) - 6, 6)
        task = tb.Task(
            "t",
            train=parts[0],
            valid=parts[1],
            loss=lambda m, b: nn.functional.cross_entropy(m(b[0]), b[1]),
        )
        optimizer = torch.optim.Adam(model.parameters())
        options = {"batch_size": 8, "epochs": 2, "checkpoint_every_steps": 3, "device": "cpu"}
        tb.Executor(
            model, [task], optimizer=optimizer, output=output, num_workers=workers,
            config=world.config, **options,
        ).train()  # fmt: skip
        return tb.load(f"{output}/model.pt", config=world.config)

    expected = train(f"{root}unbroken")
    output = world.random.choice([f"{root}run", f"{root}run", world.disk / "run"])

    def work():
        torch.testing.assert_close(train(output), expected, rtol=0, atol=0)

    return work


WORKLOADS = {each.__name__: each for each in (reading, caching, copying, checkpointing, training)}
