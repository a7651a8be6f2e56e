"""Jobs for the fault campaign.

Each sets up its inputs and returns a function that does the work and checks the result. That is
called under trouble, and once more afterwards, when it must finish whatever was left.
"""

import hashlib
import json
import signal
from types import SimpleNamespace

import torch
from torch import nn

import corpora
import texts
import torchbucket as tb
from archives import tarred, zipped
from campaign.troubles import other_version
from integrations import homes
from samples import numbered
from sites import Hub, Site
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
    """A copy lists as it goes, so the replaced object may be what it first saw."""
    return found in (data, other_version(data))


def assert_digests(found, contents):
    assert sorted(found) == sorted(hashlib.md5(data).hexdigest() for data in contents)


def epoch(dataset, workers, **options):
    loader = tb.Loader(dataset, 8, shuffle=True, num_workers=workers, collate_fn=list, **options)
    return [sample for batch in loader for sample in batch]


def reading(world, root):
    plain, members = files(world, large=world.random.choice([0, 0, 17 * MIB])), files(world)
    lines = [world.random.randbytes(500).hex().encode() for _ in range(2000)]
    pack = world.random.choice([tarred, zipped])
    store(world, {f"d/{name}": data for name, data in plain.items()})
    world.server.put({"archive": pack(members), "lines": b"\n".join(lines)})
    options, workers = {"transform": digest}, world.random.randrange(3)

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
        dataset = tb.ObjectDataset.from_prefix(f"{root}d", transform=content)
        cached = tb.CachedDataset(dataset, world.disk / "cache", min_free_bytes=0)
        for _ in range(2):
            found = [hashlib.md5(data).hexdigest() for data in epoch(cached, workers)]
            assert_digests(found, plain.values())

    return work


def copying(world, root):
    plain = files(world, large=world.random.choice([0, 12 * MIB]))
    folder = world.disk / "copy"
    store(world, {f"d/{name}": data for name, data in plain.items()})

    def whatever_has_its_name_is_whole():
        trees = [tree_of(folder), *(objects_under(world.server, p) for p in ("up/", "within/"))]
        for tree in trees:
            named = {name: data for name, data in tree.items() if name in plain}
            assert all(is_some_version(data, plain[name]) for name, data in named.items())
        if (done := world.folder / "done").exists():
            assert [sorted(tree) for tree in trees] == [sorted(plain)] * 3
            done.unlink()

    def work():
        tb.copy(f"{root}d", folder)
        tb.copy(folder, f"{root}up")
        tb.copy(f"{root}up", f"{root}within")
        (world.folder / "done").touch()

    world.invariants.append(whatever_has_its_name_is_whole)
    return work


def checkpointing(world, root, floats=None, saves=3):
    place = world.random.choice([f"{root}run", f"{root}run", world.disk / "run"])
    floats = floats or world.random.choice([1000, 1000, 2 * MIB])
    (saved := world.folder / "saved").mkdir()  # the steps that a job was told are safe

    def state(step):
        return {"weights": torch.arange(floats, dtype=torch.int32).add_(step)}

    tb.save(small := {"weights": torch.arange(100_000)}, world.disk / "plain.pt")
    store(world, {"plain.pt": (world.disk / "plain.pt").read_bytes()})

    def work():
        runs = tb.Checkpoints(place, keep=2)
        for _ in range(saves):
            step = latest.step if (latest := runs.load()) else 0
            assert step >= max((int(path.name) for path in saved.iterdir()), default=0)
            assert not latest or torch.equal(latest.state["weights"], state(step)["weights"])
            runs.save(step + 1, state(step + 1))
            runs.wait()
            (saved / str(step + 1)).touch()
        assert runs.steps()[-2:] == [step, step + 1]
        assert torch.equal(tb.load(f"{root}plain.pt")["weights"], small["weights"])

    return work


def uploading_by_the_helper(world, root):
    return checkpointing(world, root, floats=8 * MIB + 1, saves=2)


def reading_a_corpus(world, root):
    kind, workers = world.random.choice(corpora.KINDS), world.random.randrange(3)
    counts = [world.random.randrange(1, 60) for _ in range(5)]
    store(world, corpora.files_of(kind, counts, size=400, group=16))
    if world.random.random() < 0.5:
        texts.shrink()

    def work():
        dataset = corpora.opened(kind, f"{root}corpus")
        assert sorted(epoch(dataset, workers)) == [*range(sum(counts))]

    return work


def once(world, name, make):
    """What a job gives without trouble. It is kept for the launcher's later seeds."""
    if not (path := world.folder.parent / f"{name}.json").exists():
        before = set(world.server.keys())
        path.write_text(json.dumps(make()))
        for key in set(world.server.keys()) - before:
            world.server.delete(key)
    return json.loads(path.read_text())


def mixing_and_packing(world, root):
    """It saves its place with the batches so far, and goes on from there."""
    kind, workers = world.random.choice(["jsonl", "jsonl.zst"]), world.random.randrange(3)
    store(world, texts.corpus("parquet", texts.sizes_for(60, 30), 2, folder="web"))
    world.server.put(texts.corpus(kind, texts.sizes_for(40, 30), 2, first=100, folder="books"))
    texts.shrink()

    def read(workers):
        sources = {"web": texts.opened("parquet", f"{root}web")}
        sources["books"] = texts.opened(kind, f"{root}books")
        packed = tb.pack(tb.mix(sources, {"web": 3, "books": 1}), texts.tokenize, length=32)
        loader = texts.loader_of(packed, 4, num_workers=workers)
        places, batches = tb.Checkpoints(f"{root}places", keep=1), []
        if latest := places.load():
            loader.load_state_dict(latest.state["loader"])
            batches = latest.state["batches"]
        for batch in loader if len(batches) < 10 else ():
            batches.append(batch)
            if len(batches) % 4 == 0:
                places.save(len(batches), {"loader": loader.state_dict(), "batches": batches})
            if len(batches) == 10:
                break
        places.wait()
        return batches

    expected = once(world, kind, lambda: read(0))
    assert len(expected) == 10

    def work():
        assert read(workers) == expected

    return work


class Redirector(Site):
    def answer(self, path, query, request):
        return 302, {"Location": self.target + path}, b""


def following_redirects(world, root):
    """From the Hub or a web server to the store, whose troubles then show."""
    files, workers = corpora.files_of("parquet", [30, 40, 20], size=400), world.random.randrange(3)
    world.server.configure(public=True)
    bucket = f"{world.server.endpoint}/bucket"
    if world.random.random() < 0.5:
        (site := Hub(SimpleNamespace(files={}, needs={}, origin=bucket))).files.update(files)
        world.server.put({f"{site.commit()}/{name}": data for name, data in files.items()})
        uri = "hf://datasets/own/data/corpus"
    else:
        (site := Redirector()).target = bucket
        store(world, files)
        uri = f"{site.origin}/corpus/{{000..002}}.parquet"

    def work():
        config = tb.StoreConfig(endpoint=site.origin if "hf:" in uri else None, stall_timeout_s=1)
        assert sorted(epoch(corpora.opened("parquet", uri, config=config), workers)) == [*range(90)]

    return work


def count_steps(world, total):
    """No checkpoint may be lost, so only the steps after the last whole one are trained twice."""
    (trace := world.folder / "trace-0").write_text("")

    def check():
        if len(world.codes) == 2:
            # Up to two saves are under way, with two steps between them. SIGTERM must lose nothing.
            repeated = 0 if world.codes[0] in (0, 75, -signal.SIGTERM) else 7
            assert total <= len(trace.read_text().splitlines()) <= total + repeated

    world.invariants.append(check)


def features(item):
    return torch.tensor([int(item.read()) / 30, 1.0]) + torch.rand(2), item.label


def training(world, root):
    store(world, {f"d/{n % 3}/{n}": b"%d" % n for n in range(30)})
    workers = world.random.randrange(3)

    def loss(model, batch):
        with open(world.folder / "trace-0", "a") as trace:
            trace.write("\n" * model.training)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def train(output):
        data = tb.ObjectDataset.from_prefix(f"{root}d", transform=features)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Linear(8, 3))
        parts = data.split(len(data) - 6, 6)
        task = tb.Task("t", train=parts[0], valid=parts[1], loss=loss)
        optimizer = torch.optim.Adam(model.parameters())
        options = {"batch_size": 4, "epochs": 2, "checkpoint_every_steps": 2, "device": "cpu"}
        tb.Executor(
            model, [task], optimizer=optimizer, output=output, num_workers=workers, **options
        ).train()
        return [tensor.tolist() for tensor in tb.load(f"{output}/model.pt").values()]

    expected = once(world, "executor", lambda: train(f"{root}unbroken"))
    count_steps(world, 12)
    output = world.random.choice([f"{root}run", f"{root}run", world.disk / "run"])

    def work():
        assert train(output) == expected

    return work


def in_home(name):
    def workload(world, root):
        store(world, numbered(24))
        homes.EPOCHS, workers = 2, world.random.choice([0, 0, 1])

        def train(output):
            homes.OUTPUT, job = output, homes.Job(world.folder, 0, 1, workers=workers)
            homes.HOMES[name](job)
            return [tensor.tolist() for tensor in job.model.state_dict().values()]

        expected = once(world, name, lambda: train(f"{root}unbroken"))
        count_steps(world, 12)

        def work():
            assert train(f"{root}run") == expected

        return work

    return workload


IN_FRAMEWORKS = {name: in_home(name) for name in ("plain", "lightning", "trainer", "accelerate")}
WORKLOADS = IN_FRAMEWORKS | {
    each.__name__: each
    for each in (
        *(reading, caching, copying, checkpointing, training, reading_a_corpus),
        *(mixing_and_packing, uploading_by_the_helper, following_redirects),
    )
}
