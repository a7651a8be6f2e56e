import collections
import contextlib
import functools
import gc
import importlib
import io
import mmap
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
import types
import warnings
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import torchbucket as tb
from data.cache import cached_by_version_1
from samples import RandomNumbers, draws, number, numbered, png, shaded_images
from support import (
    FIXTURES,
    environment_for,
    logged,
    make_tree,
    random_bytes,
    run_python,
    script,
    started,
    write,
)
from torchbucket._util.digest import digest_of
from torchbucket.compat.s3torchconnector import S3MapDataset
from torchbucket.data.cache import cache_files, verify
from torchbucket.data.cache._folder import network_file_system

Pair = collections.namedtuple("Pair", "left right")
Cached = functools.partial(tb.CachedDataset, min_free_bytes=0)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def objects(server, config):
    server.put(numbered(40))
    return lambda transform=number: tb.ObjectDataset.from_prefix(
        "s3://bucket/d", transform=transform, config=config
    )


def gets(server):
    return sorted(request.key for request in logged(server, "get"))


def round_trip(root, samples):
    Cached(samples, root).build(num_workers=0)
    return list(Cached(None, root))


def with_draws(sample):
    return sample, *draws()


def test_tensors_and_arrays(root):
    tensors = [
        torch.arange(24).reshape(2, 3, 4).to(t) for t in (torch.uint8, torch.bool, torch.bfloat16)
    ]
    tensors += [tensors[0].permute(2, 0, 1), tensors[2][:, ::2], torch.ones(1).expand(3, 2)]
    tensors += [torch.tensor(1.5), torch.empty(0, 2), torch.ones(2, dtype=torch.cfloat).conj()]
    arrays = [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(9, dtype=">i2")[::2],
        np.array(["猫", "ab"]),
    ]
    arrays += [np.array(3), np.empty((0, 1)), np.array([None]), np.zeros(2, "i4,f4"), np.float32(2)]
    found = round_trip(root, [{"t": Pair(tensors, (arrays, bytes(300), b"", range(2)))}])[0]["t"]
    assert type(found) is Pair
    torch.testing.assert_close(found.left, tensors, rtol=0, atol=0)
    assert found.left[3].stride() == tensors[3].stride()
    assert found.right[1:] == (bytes(300), b"", range(2))
    for ours, theirs in zip(found.right[0], arrays, strict=True):
        assert (type(ours), ours.dtype, ours.tolist()) == (
            type(theirs),
            theirs.dtype,
            theirs.tolist(),
        )


def test_images_of_every_mode(root):
    images = [Image.frombytes(mode, (9, 5), random_bytes(200)) for mode in Image.MODES]
    photo = Image.frombytes("RGBA", (9, 5), random_bytes(200))
    photo.convert("RGB").quantize(4).save(file := io.BytesIO(), "PNG", transparency=2)
    images += [Image.open(file), photo.quantize(4)]
    for ours, theirs in zip(round_trip(root, images), images, strict=True):
        assert (ours.mode, ours.size, ours.info) == (theirs.mode, theirs.size, theirs.info)
        assert ours.tobytes() == theirs.tobytes()
        if ours.mode == "P":
            assert ours.convert("RGBA").tobytes() == theirs.convert("RGBA").tobytes()


def test_changing_a_sample_never_changes_the_cache(root):
    cached = Cached([(torch.zeros(3), np.zeros(3), Image.new("L", (2, 2)))], root)
    for _ in range(3):
        tensor, array, image = cached[0]
        assert (tensor.sum(), array.sum(), image.getpixel((0, 0))) == (0, 0, 0)
        tensor += 1
        array += 1
        image.putpixel((0, 0), 1)


def test_a_version_cannot_choose_among_caches(root):
    with pytest.raises(tb.ConfigError, match="chosen by name, not by version"):
        Cached(None, root, version=2)


def test_version_1_still_opens(root):
    write(root / ".torchbucket-cache-0123456789abcdef.mdb", (FIXTURES / "cache-v1").read_bytes())
    ((tensor, array, image, data, item),) = Cached(None, root)
    assert (tensor.tolist(), array.tolist(), data) == ([[0, 2], [1, 3]], [1.5], bytes(300))
    assert (image.getpixel((0, 0)), item.read(), item.uri) == ((1, 2, 3), b"1", "s3://bucket/k")


def test_the_caches_of_version_1_are_found_complete(server, root, monkeypatch):
    monkeypatch.setattr(os, "environ", environment_for(server))
    monkeypatch.setattr(tb, "__version__", "7.0")
    for moved in (tb.ObjectDataset, tb.open):
        monkeypatch.setattr(moved, "__module__", "torchbucket.elsewhere")
    server.put(cached_by_version_1.OBJECTS)
    with zipfile.ZipFile(FIXTURES / "caches-v1.zip") as archive:
        archive.extractall(root)
    stored, datasets = cache_files(root), cached_by_version_1.datasets()
    server.take_log()
    caches = {name: Cached(dataset, root) for name, dataset in datasets.items()}
    assert [name for name, cached in caches.items() if not cached.is_complete] == []
    assert all(len(list(cached)) for cached in caches.values())
    assert list(caches["lines"]) == [b"one", b"two"]
    assert caches["read"]._keys.of_record(0).hex() == "729ed9ce54e24a75be3c7107be25abb51b"
    assert (gets(server), cache_files(root)) == ([], stored)
    # The image recipe now decodes in another way, and its old cache opens without a source.
    (path,) = set(stored) - {cached._database.path for cached in caches.values()}
    os.renames(path, os.path.join(root, "alone", os.path.basename(path)))
    images = Cached(None, os.path.join(root, "alone"))
    assert [(image.unique().item(), label) for image, label in images] == [(97, 0), (98, 1)]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_uncached_cold_and_warm_give_the_same_batches(server, objects, root, num_workers):
    def epoch(dataset):
        return list(tb.Loader(dataset, 8, shuffle=True, num_workers=num_workers, collate_fn=list))

    expected = epoch(objects(lambda item: with_draws(number(item))))
    server.configure(latency_s=0.2)
    server.take_log()
    assert epoch(Cached(objects(), root, transform=with_draws)) == expected
    requests = logged(server, "get")
    assert len(requests) == 40
    assert max(request.concurrent for request in requests) > 8
    assert epoch(Cached(objects(), root, transform=with_draws)) == expected
    assert epoch(Cached(None, root, transform=with_draws)) == expected
    assert gets(server) == []


def test_sums_read_ahead_and_split_does_not_slip_past_the_cache(server, objects, root):
    cached = Cached(objects(), root)
    assert (cached + cached).__getitems__([1, 42]) == [1, 2]
    with pytest.raises(AttributeError, match="split the dataset first"):
        cached.split(0.5, 0.5)
    for name in ("filter", "select"):
        with pytest.raises(AttributeError, match=f"call {name} on the dataset"):
            getattr(cached, name)


def test_a_deleted_local_file_is_a_bad_sample(tmp_path, root):
    make_tree(tmp_path, numbered(8))
    cached = Cached(tb.ObjectDataset.from_prefix(tmp_path / "d", transform=number), root)
    (tmp_path / "d/00003").unlink()
    with pytest.warns(UserWarning, match="00003"):
        (batch,) = tb.Loader(cached, 8, max_bad_samples=3)
    assert (len(batch), 3 in batch) == (8, False)


def test_a_damaged_record_is_read_again_and_mended(root):
    samples = [torch.full([9000], 7, dtype=torch.uint8)]
    Cached(samples, root).build(num_workers=0)
    (path,) = cache_files(root)
    with open(path, "r+b") as file:
        file.seek(file.read().index(b"\7" * 9000) + 100)
        file.write(b"X")
    with pytest.raises(tb.DataError, match=r"sample 0 in .* is damaged"):
        Cached(None, root)[0]
    for source in (samples, None):
        assert Cached(source, root)[0].unique().tolist() == [7]


def test_items_are_cached_raw_under_any_loader(server, objects, root):
    for expected_gets in (40, 0):
        batches = DataLoader(Cached(objects(None), root, transform=number), 16, num_workers=1)
        assert torch.cat(list(batches)).tolist() == list(range(40))
        assert len(gets(server)) == expected_gets


def test_only_what_changed_is_fetched_again(server, objects, root):
    Cached(objects(), root).build(num_workers=2)
    server.put({"d/00007": b"9", "d/0": b"-1"})
    server.take_log()
    left, right = objects().split(0.5, 0.5)
    assert sorted(Cached(ConcatDataset([right, left]), root)) == sorted(
        [-1, 9, *{*range(40)} - {7}]
    )
    assert gets(server) == ["d/0", "d/00007"]


def test_a_changed_decode_step_is_noticed_across_processes(server, tmp_path, root):
    server.put(numbered(3))
    source = """
        import functools, sys, torchbucket as tb
        sys.path.insert(0, "{folder}")
        import helpers
        OFFSET = 0
        class Scale:
            def __init__(self, factor): self.factor = factor
            def __call__(self, value): return value * self.factor if "a" in {{"a", "b"}} else 0
        def make(closed, step):
            def decode(item, given, default=0):
                return step(helpers.parse(item)) + OFFSET + closed + given + default
            return decode
        def show(closed=0, given=0, factor=1, **options):
            before = tb.counters()
            decode = functools.partial(make(closed, Scale(factor)), given=given)
            data = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=decode)
            cached = tb.CachedDataset(data, "{root}", min_free_bytes=0, **options)
            print("got", cached[2], (tb.counters() - before).requests - 1)
        show(); show(closed=1); show(given=2); show(factor=3); show(version=2)
        OFFSET = 10
        show()
        OFFSET = 0
        helpers.BASE = 100
        show()
        Scale.__call__ = lambda self, value: -value
        show()
    """.format(folder=tmp_path, root=root)  # noqa: UP032
    write(tmp_path / "helpers.py", b"BASE = 0\ndef parse(item): return BASE + int(item.read())")
    for fetches, hash_seed in [(1, "1"), (0, "2")]:
        lines = run_python(script(source), server, PYTHONHASHSEED=hash_seed).splitlines()
        expected = [f"got {value} {fetches}" for value in (2, 3, 4, 6, 2, 12, 102, -102)]
        assert [line for line in lines if line.startswith("got")] == expected


class TestImageFolder:
    @pytest.fixture
    def images(self, tmp_path):
        for key, data in shaded_images(6, "images").items():
            write(tmp_path / key, data)
        return tmp_path / "images"

    def read(self, images, root, size=8):
        """The samples, and how many of them were decoded."""
        steps = transforms.Compose([transforms.Resize(size), transforms.PILToTensor()])
        cached = Cached(ImageFolder(images, steps), root)
        load, loaded = cached.dataset.loader, []
        cached.dataset.loader = lambda path: loaded.append(path) or load(path)
        samples = list(cached)
        torch.testing.assert_close(samples, list(ImageFolder(images, steps)))
        return len(loaded)

    def test_staging_again_keeps_it_and_an_edit_does_not(self, images, root, tmp_path):
        assert [self.read(images, root), self.read(images, root)] == [6, 0]
        shutil.copytree(images, tmp_path / "staged", copy_function=shutil.copy)
        assert self.read(tmp_path / "staged", root) == 0
        path = images / "dark/0.png"
        status, other = path.stat(), png(np.zeros((28, 28), np.uint8))
        path.write_bytes(other.ljust(status.st_size, b"\0"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert self.read(images, root) == 1
        assert self.read(images, root, size=9) == 6

    @pytest.mark.filterwarnings("ignore:.*would be a class")
    @pytest.mark.parametrize("inside", ["", "cache/deep"])
    def test_a_cache_inside_does_not_break_it(self, images, inside):
        assert [self.read(images, images / inside), self.read(images, images / inside)] == [6, 0]
        assert Cached(None, images).classes == ImageFolder(images).classes == ["dark", "light"]


class Files:
    def __init__(self, folder):
        self.data_dir = folder

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return (self.data_dir / "a.txt").read_text()


def test_other_datasets_are_tied_to_their_attributes_and_files(root, tmp_path):
    for folder, text in [("one", "old"), ("two", "old"), ("one", "new")]:
        write(tmp_path / folder / "a.txt", text.encode())
        assert Cached(Files(tmp_path / folder), root)[0] == text
    assert len(cache_files(root)) == 2
    assert [list(Cached(Subset(data, [1]), root)) for data in ([1, 2], [1, 3])] == [[2], [3]]


def as_version_1_left_it(cached):
    with cached._database.environment.writing() as transaction:
        transaction.delete(b"#state")


@pytest.mark.parametrize("most_hashed", [0, 1 << 30])
@pytest.mark.parametrize("is_old", [False, True])
def test_an_edit_that_keeps_the_size_is_noticed(root, tmp_path, monkeypatch, most_hashed, is_old):
    monkeypatch.setattr("torchbucket.data.cache._sources._MOST_HASHED_BYTES", most_hashed)
    path, padding = tmp_path / "d/a.txt", "-" * 100_000
    for number_, middle in enumerate(["old", "new", "end"]):
        write(path, f"{padding}{middle}{padding}".encode())
        os.utime(path, (0, time.time() + 1 if is_old and number_ else 0))
        cached = Cached(Files(tmp_path / "d"), root)
        assert cached[0].strip("-") == middle
        if is_old and not number_:
            as_version_1_left_it(cached)
        assert Cached(Files(tmp_path / "d"), root).is_complete
        if is_old and not number_:
            as_version_1_left_it(cached)


def test_objects_that_are_read_in_any_version_are_never_stale(server, root, monkeypatch):
    monkeypatch.setattr(os, "environ", environment_for(server))
    for content in (b"1", b"2"):
        server.put({"k": content})
        source = S3MapDataset.from_objects("s3://bucket/k", region="us-east-1", transform=number)
        assert Cached(source, root)[0] == int(content)


class Holder:
    def __init__(self, handle):
        self.handle = handle

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.handle.seek(0)
        return self.handle.read()


def test_datasets_that_hold_only_a_handle_are_told_apart(root, tmp_path):
    for text in (b"train", b"valid"):
        write(tmp_path / text.decode(), text)
        with open(tmp_path / text.decode(), "rb") as file:
            assert (
                Cached(Holder(file), root)[0] == Cached(Holder(io.BytesIO(text)), root)[0] == text
            )
    with pytest.warns(UserWarning, match="cannot notice a change in: mmap.*version="):
        Cached(Holder(mmap.mmap(-1, 1)), root)


class WithMasks:
    def __init__(self, images, masks):
        self.images, self.masks = images, masks

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.masks[index]

    def sample_id(self, index):
        return self.images.sample_id(index)


class Scaled(tb.ObjectDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) * self._factor


def test_what_forwarded_ids_do_not_cover_still_counts(server, config, objects, root):
    for value in (1, 2):
        server.put({"m/0": str(value).encode()})
        masks = tb.ObjectDataset.from_prefix("s3://bucket/m", transform=number, config=config)
        assert Cached(WithMasks(objects(), masks), root)[0] == value
        scaled = Scaled.from_prefix("s3://bucket/d", transform=number, config=config)
        scaled._factor = value
        assert Cached(scaled, root)[3] == 3 * value


def test_a_local_dataset_that_is_staged_again_is_not_cached_again(root, tmp_path):
    for content, records in [(b"1", 1), (b"1", 1), (b"2", 2)]:
        write(tmp_path / "d/k", content)
        cached = Cached(tb.ObjectDataset.from_prefix(tmp_path / "d", transform=number), root)
        assert not cached.is_complete
        assert cached[0] == int(content)
        assert verify(*cache_files(root)) == (records, 0)


class Noisy:
    """Only the last sample is random."""

    def __init__(self, kind):
        self.kind, self.own = kind, np.random.default_rng(0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index < 39:
            return 0
        if self.kind == "own":
            return self.own.random()
        return {"torch": lambda: float(torch.rand(1)), "numpy": np.random.rand}.get(
            self.kind, lambda: random.random()
        )()


@pytest.mark.parametrize("kind", ["torch", "numpy", "python", "own"])
def test_a_random_source_is_never_frozen(root, kind):
    cached = Cached(Noisy(kind), root)
    with pytest.warns(
        UserWarning, match=r"is not cached.*CachedDataset\(dataset, root, transform="
    ):
        assert len({list(cached)[-1] for _ in range(3)}) == 3
    assert not cached.is_complete


def test_a_generator_that_is_made_for_each_sample_is_noticed(objects, root):
    cached = Cached(objects(lambda item: np.random.default_rng().random()), root)
    with pytest.warns(UserWarning, match="is not cached"):
        assert cached[0] != cached[0]


def test_a_cache_of_other_data_of_the_same_kind_is_not_reclaimed(root):
    Cached([bytes(100_000)] * 5, root).build(num_workers=0)
    gc.collect()
    with pytest.warns(UserWarning, match="no more samples"):
        Cached([b"1" * 100_000] * 5, root, max_bytes=700_000).build(num_workers=0)
    assert len(cache_files(root)) == 2


def test_random_samples_are_kept_only_for_who_asks(root):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Cached(range(2), root, transform=with_draws)[0]
        frozen = Cached(RandomNumbers(2), root, freeze_random=True)
        assert list(frozen) == list(frozen)
    for _ in range(2):
        with (
            pytest.warns(UserWarning, match="is not cached") if not _ else contextlib.nullcontext()
        ):
            assert Cached(RandomNumbers(2), root)[0] != frozen[0]
        as_version_1_left_it(frozen)
        for path in set(cache_files(root)) - {frozen._database.path}:
            os.unlink(path)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_two_instances_pickles_and_workers_share_it(server, objects, root, method):
    first, second = Cached(objects(), root), Cached(objects(), root)
    assert (first[1], second[1], pickle.loads(pickle.dumps(first))[1]) == (1, 1, 1)
    loader = tb.Loader(second, 8, num_workers=2, multiprocessing_context=method)
    assert torch.cat(list(loader)).tolist() == list(first) == list(range(40))
    assert len(gets(server)) == 40


def test_without_a_source_it_must_be_complete_and_unambiguous(root):
    with pytest.raises(tb.NotFoundError):
        Cached(None, root)
    Cached(range(3), root, name="train")[0]
    with pytest.raises(tb.DataError, match="1 of 3"):
        Cached(None, root)
    assert list(Cached(range(2), root, name="valid")) == [0, 1]
    with pytest.raises(tb.ConfigError, match=r"train.*valid"):
        Cached(None, root)
    assert list(Cached(None, root, name="valid")) == [0, 1]


def test_read_only_folder(server, root, tmp_path):
    source = f"""
        import os, torchbucket as tb
        os.chdir({str(tmp_path)!r})
        # By a path that needs no right to the test's private folders above.
        def read(): return list(tb.CachedDataset(range(3), "/proc/self/cwd/cache"))
        tb.CachedDataset(range(3), "cache", min_free_bytes=0)[1]
        before = {{name: os.stat("cache/" + name).st_mtime_ns for name in os.listdir("cache")}}
        for name in before: os.chmod("cache/" + name, 0o444)
        os.chmod("cache", 0o555); os.chmod(".", 0o755)
        if os.getuid() == 0: os.setuid(65534)
        print(read(), before == {{name: os.stat("cache/" + name).st_mtime_ns for name in before}})
    """
    output = run_python(script(source), server)
    assert "cannot write to" in output
    assert "[0, 1, 2] True" in output


class Blobs:
    def __len__(self):
        return 3000

    def __getitem__(self, index):
        return index, index.to_bytes(4, "big") * (index * 37 % 9000)


@pytest.mark.parametrize("limit", [{"max_bytes": 3_000_000}, {"min_free_bytes": 1 << 60}])
def test_when_full_it_says_so_once_and_reads_the_source(root, limit, capsys):
    with pytest.warns(UserWarning, match=f"no more samples.*{next(iter(limit))}") as caught:
        assert list(Cached(Blobs(), root, **limit)) == [Blobs()[i] for i in range(3000)]
    assert len(caught) == 1
    assert "when complete" in capsys.readouterr().err
    assert sum(path.stat().st_size for path in root.glob("*.mdb")) < 3_100_000


def test_old_caches_make_room_unless_they_are_open_or_irreplaceable(server, config, root, tmp_path):
    def fill(name, place=None, **options):
        files = {f"{name}/{n}": bytes(100_000) for n in range(10)}
        if place is None:
            make_tree(tmp_path, files)
        source = tb.ObjectDataset.from_prefix(place or tmp_path / name, config=config)
        cached = Cached(source, root, version=name, name=name, **options)
        cached.build(num_workers=0)
        return cached

    server.put({f"{name}/{n}": bytes(100_000) for name in ("old", "gone") for n in range(10)})
    paths = {name: fill(name)._database.path for name in ("deleted", "alone", "busy", "newest")}
    still_open = fill("open")
    shutil.rmtree(tmp_path / "deleted")
    Cached(None, root, name="alone")
    for name in ("gone", "old"):
        paths[name] = fill(name, f"s3://bucket/{name}")._database.path
    server.delete("gone/9")
    fill("newest")
    gc.collect()
    holder = (
        f"import lmdb; e = lmdb.open({paths['busy']!r}, subdir=False); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", holder], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        room = sum(map(os.path.getsize, cache_files(root))) + 500_000
        first = fill("first", "s3://bucket/old", max_bytes=room)
        assert first.is_complete
        assert [name for name, path in paths.items() if not os.path.exists(path)] == ["old"]
        with pytest.warns(UserWarning, match="no more samples"):
            fill("second", "s3://bucket/old", max_bytes=1)
        process.communicate(b"\n")
    assert [name for name, path in paths.items() if not os.path.exists(path)] == ["newest", "old"]
    assert os.path.exists(still_open._database.path)


@pytest.mark.parametrize("limit", [50_000, 2_000_000])
def test_a_limit_on_file_sizes_is_named(server, root, limit):
    source = f"""
        import resource, torchbucket as tb
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        samples = [bytes([n]) * 100_000 for n in range(40)]
        assert list(tb.CachedDataset(samples, {str(root)!r}, min_free_bytes=0)) == samples
    """
    assert "(ulimit -f)" in run_python(script(source), server)


def check_for_ever(root, seed):
    cached, source, choose = Cached(Blobs(), root), Blobs(), random.Random(seed)
    while True:
        indices = choose.sample(range(len(source)), 8)
        assert cached.__getitems__(indices) == [source[index] for index in indices]


def test_writers_killed_at_random_moments(root):
    def start(seed):
        process = multiprocessing.get_context("fork").Process(
            target=check_for_ever, args=(root, seed)
        )
        process.start()
        return process

    choose, counts = random.Random(0), []
    cached, survivor = Cached(Blobs(), root), start(-1)
    try:
        for seed in range(40):
            victim = start(seed)
            time.sleep(choose.uniform(0, 0.06))
            victim.kill()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL
            counts.append(cached._database.count(cached._view))
        assert survivor.is_alive()
    finally:
        survivor.kill()
        survivor.join()
    assert counts == sorted(counts)
    assert counts[-1] > 0
    cached.build(num_workers=0)
    assert list(Cached(None, root)) == [Blobs()[index] for index in range(3000)]


def test_network_file_systems_are_recognised(tmp_path):
    write(
        tmp_path / "mounts", b"a / ext4 rw\nb /mnt/my\\040nfs nfs4 rw\nc /mnt/my\\040nfs/d xfs rw"
    )
    found = [
        network_file_system(f, tmp_path / "mounts") for f in ("/mnt/my nfs/c", "/mnt/my nfs/d/c")
    ]
    assert found == ["nfs4", None]


def test_command_shows_verifies_and_clears(server, root):
    def command(*options):
        with started(["-m", "torchbucket", "cache", root, *options], server) as process:
            return process.communicate()[0], process.returncode

    samples = [b"first" * 2000, b"second" * 2000]
    list(Cached(samples, root, name="mine"))
    write(root / "notes.mdb", b"not ours")
    (path,) = cache_files(root)
    with open(path, "r+b") as file:
        file.seek(file.read().index(b"secondsecond"))
        file.write(b"X")
    output, code = command("--verify")
    assert "2 samples checked, 1 damaged" in output
    assert "mine: 1 of 2 cached" in output
    assert code == 1
    still_open = Cached(samples, root, name="mine")
    assert list(still_open) == samples
    assert command("--clear", "--verify")[1] != 0
    assert command("--clear")[1] == 0
    assert os.listdir(root) == ["notes.mdb"]
    assert list(still_open) == list(Cached(samples, root)) == samples


@pytest.mark.parametrize(
    "transform",
    [
        "functools.partial(lambda item, module: module.SIZE, module=settings)",
        "lambda item: (lambda module: getattr(module, 'SI' + 'ZE'))(settings)",
        "lambda item: settings.SIZE",
    ],
)
def test_a_module_of_settings_counts_however_it_is_reached(tmp_path, root, transform):
    settings = types.ModuleType("own_settings")
    function = eval(transform, {"functools": functools, "settings": settings})
    source = tb.ObjectDataset.from_prefix(make_tree(tmp_path / "d", {"a": b""}), transform=function)
    for settings.SIZE in (2, 3):
        assert list(tb.CachedDataset(source, root)) == [settings.SIZE]
    settings.unrelated = 1
    assert tb.CachedDataset(source, root).is_complete == transform.endswith(".SIZE")


def test_a_library_in_any_folder_counts_by_its_version(tmp_path, monkeypatch):
    """As after `pip install --target`. Going through all of PyTorch's code would take minutes."""
    source = "__version__ = '1'\nfactor = 2\ndef scale(n): return n * factor\n"
    files = {"far_library/__init__.py": source, "far_own.py": source}
    files["far_library-1.dist-info/RECORD"] = "far_library/__init__.py,,\n"
    make_tree(tmp_path, {name: text.encode() for name, text in files.items()})
    monkeypatch.syspath_prepend(tmp_path)
    for name, is_noticed in [("far_library", False), ("far_own", True)]:
        before = digest_of((module := importlib.import_module(name)).scale)
        module.factor = 3
        assert (digest_of(module.scale) != before) == is_noticed
        before, module.__version__ = digest_of(module.scale), "2"
        assert (digest_of(module.scale) == before) == is_noticed
