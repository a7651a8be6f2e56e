import json
import os
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

import torchbucket as tb
from archives import tarred, zipped
from corpora import parquet
from image_runs import executor_for, shades
from support import environment_for, logged, make_tree

FILES = shades(6, ("dark", "grey", "light"))
NAMES = [path.partition("/")[0] for path in FILES]
CLASSES = ["dark", "grey", "light"]


def table(header, row):
    return "\n".join([header, *map(row, FILES)]).encode()


@pytest.fixture
def data(tmp_path, monkeypatch):
    cells = [{"bytes": content, "path": path} for path, content in FILES.items()]
    numbers = [CLASSES.index(name) for name in NAMES]
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": CLASSES}}}}
    hub = pa.table({"image": cells, "label": numbers})
    members = zip(FILES.values(), numbers, strict=True)
    files = {
        **{f"d/{path}": content for path, content in FILES.items()},
        **{f"{'ab'[path[0] == 'l']}/{path}": content for path, content in FILES.items()},
        "d.zip": zipped({f"top/{path}": v for path, v in FILES.items()} | {"top/README": b""}),
        "ds.zip": zipped(
            {f"ds/{part}/{path}": v for part in ("train", "test") for path, v in FILES.items()}
        ),
        "d.tar.gz": tarred({path.replace(".", ".x."): v for path, v in FILES.items()}, "w:gz"),
        "shards/0.tar": tarred(
            {
                name: value
                for n, (content, label) in enumerate(members)
                for name, value in [(f"{n}.png", content), (f"{n}.cls", b"%d" % label)]
            }
        ),
        "t.csv": table("id,File,Label", lambda path: f"7,d/{path},{path.partition('/')[0]}"),
        "other/t.jsonl": "\n".join(
            json.dumps({"x": path, "y": name}) for path, name in zip(FILES, NAMES, strict=True)
        ).encode(),
        "hub/0.parquet": parquet(
            hub.replace_schema_metadata({"huggingface": json.dumps(features)}), row_group_size=4
        ),
        "plain.parquet": parquet({"jpg": list(FILES.values()), "class": NAMES}),
    }
    monkeypatch.chdir(make_tree(tmp_path, files))
    tb.ObjectDataset.from_prefix("d").save_manifest("d.manifest")
    tb.ObjectDataset.from_table("t.csv", files="File", label="Label").save_manifest("t.manifest")
    return tmp_path


def samples_of(dataset):
    return next(iter(tb.Loader(dataset, 1000)))


SOURCES = [
    'train = "d.zip"',
    'train = "ds.zip/train"',
    'train = "ds.zip/ds/test/"',
    'train = "d.tar.gz"',
    'train = "t.csv"',
    'train = "other/t.jsonl"\nimage_root = "d"\nlabel_column = "y"',
    'train = "hub"',
    'train = "hub/*.parquet"',
    'train = "plain.parquet"',
    'train = "d.manifest"',
    'train = "t.manifest"',
    'train = ["a", "b"]',
    'train = "d/*/*.png"',
    f'train = "shards"\nclasses = {CLASSES}',
]


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_source_gives_the_folders_samples(data, source, monkeypatch):
    monkeypatch.setattr("torchbucket.data.cache._filler._MOST_LEFT_FREE", 0)
    expected = samples_of(executor_for(data, 'train = "d"').tasks[0].train)
    for more in ("", 'cache = "cache"'):
        (task,) = executor_for(data, source, more).tasks
        assert task.classes == CLASSES
        torch.testing.assert_close(samples_of(task.train), expected)
    more = '\nvalid_fraction = 0.34\nstratify = true\naugment = ["crop"]'
    executor = executor_for(data, source + more, "epochs = 1")
    assert set(samples_of(executor.tasks[0].valid)[1].tolist()) == {0, 1, 2}
    executor.train()
    model, uri = tb.load_model("run"), json.loads(source.splitlines()[0][8:])
    root = {"image_root": "d"} if "image_root" in source else {}
    assert model.evaluate(uri, **root) == pytest.approx(model.evaluate("d"))
    if isinstance(uri, str) and not root:
        found, wanted = ([row["probability"] for row in model.predict(u)] for u in (uri, "d"))
        assert found == wanted


def test_a_picture_keeps_its_side_in_a_zip_and_beside_a_new_class(data):
    def valid(source):
        task = f"{source}\nvalid_fraction = 0.34\nstratify = true"
        return samples_of(executor_for(data, task).tasks[0].valid)[0]

    assert torch.equal(valid('train = "d.zip"'), whole := valid('train = "d"'))
    assert torch.equal(valid('train = "a"'), whole[:4])


@pytest.mark.parametrize("source", ["d", "d.zip"])
@pytest.mark.parametrize(
    ("keys", "classes", "labels"),
    [
        ('exclude = "grey"', ["dark", "light"], [0] * 6 + [1] * 6),
        ('include = ["dark/*", "*/1.png"]\nexclude = "dark/[2-5].*"', CLASSES, [0, 0, 1, 2]),
    ],
)
def test_include_and_exclude(data, source, keys, classes, labels):
    (task,) = executor_for(data, f'train = "{source}"\n{keys}').tasks
    assert (task.classes, samples_of(task.train)[1].tolist()) == (classes, labels)


@pytest.mark.parametrize("source", ["d", "d.zip", "t.csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_blocklist_as_people_save_it(data, source, encoding, capsys):
    lines = ["# blurred", "dark/0.png ", "", '"grey\\1.png"', "./light/2.png", "5.png", "ark/1.png"]
    (data / "bad.txt").write_bytes("\r\n".join(lines).encode(encoding))
    (task,) = executor_for(data, f'train = "{source}"\nblocklist = "bad.txt"').tasks
    assert Counter(samples_of(task.train)[1].tolist()) == {0: 4, 1: 4, 2: 4}
    assert "leaves out 6 pictures; 1 line" in capsys.readouterr().err


def test_a_blocklist_from_a_mac(data):
    (data / "d/dark/0.png").rename(data / "d/dark/é.png")
    (data / "bad.txt").write_text(unicodedata.normalize("NFD", f"{data}/d/dark/é.png"))
    assert len(executor_for(data, 'train = "d"\nblocklist = "bad.txt"').tasks[0].train) == 17


def test_groups_stay_on_one_side_as_pictures_are_added(data):
    def numbers(executor):
        paths = (getattr(executor.tasks[0], split).keys for split in ("train", "valid"))
        return [{key.rpartition("/")[2] for key in keys} for keys in paths]

    task = "train = 'd'\nvalid_fraction = 0.4\ngroups = '/(\\d+)'\nstratify = true"
    (executor := executor_for(data, task, "epochs = 1")).train()
    train, valid = numbers(executor)
    assert train.isdisjoint(valid)
    make_tree(data / "d", {f"dark/{n}_again.png": FILES["dark/0.png"] for n in range(12)})
    now = numbers(executor_for(data, task, "seed = 5"))
    for before, after in zip((train, valid), now, strict=True):
        assert before | {name.replace(".", "_again.") for name in before} <= after


TAGS = {"dark": ["dim"], "grey": ["dim", "lit"], "light": ["lit"]}


@pytest.mark.parametrize(
    ("header", "cell", "keys"),
    [
        ("labels", ";".join, ""),
        ("tags", " ".join, 'label_separator = " "'),
        ("labels", lambda tags: f'"{tags}"', ""),
        ("labels", lambda tags: f'"{tuple(tags)}"', ""),
        ("labels", lambda tags: f'"{set(tags)}"', ""),
        ("labels", lambda tags: str(np.array(tags)), ""),
        ("labels", lambda tags: str(np.array([int(tag == "lit") for tag in tags])), ""),
        ("dim,lit", lambda t: f"{int('dim' in t)},{'lit' in t}", 'label_column = ["dim", "lit"]'),
    ],
)
def test_several_labels(data, header, cell, keys):
    rows = table(f"file,{header}", lambda path: f"d/{path},{cell(TAGS[path.partition('/')[0]])}")
    (data / "m.csv").write_bytes(rows)
    executor = executor_for(data, f'train = "m.csv"\nmulti_label = true\n{keys}', "epochs = 20")
    assert samples_of(executor.tasks[0].train)[1][::6].tolist() == [[1, 0], [1, 1], [0, 1]]
    if cell == ";".join:
        executor.train()
        model = tb.load_model("run")
        assert model.evaluate("m.csv")["t/micro_f1"] == 1
        assert [sorted(row["labels"]) for row in model.predict("d")[::6]] == list(TAGS.values())


def test_a_row_for_each_label(data):
    rows = [
        "file,label",
        "d/dark/0.png,dim",
        "d/grey/0.png,dim",
        "d/dark/1.png,NA",
        "d/grey/0.png,lit",
    ]
    (data / "m.csv").write_text("\n".join(rows))
    (task,) = executor_for(data, 'train = "m.csv"\nmulti_label = true\nmissing = "NA"').tasks
    assert samples_of(task.train)[1].tolist() == [[1, 0], [1, 1], [0, 0]]


def test_class_weights_add_up_over_pieces(data):
    task = 'train = "d"\nexclude = "dark/[1-5].png"\nclass_weights = "balanced"'
    (own,) = (executor := executor_for(data, task)).tasks
    batch = samples_of(own.train)
    total, count = own.loss(executor.model.train(), batch)
    each = torch.nn.functional.cross_entropy(
        *own.metric_inputs(executor.model, batch), reduction="none"
    )
    by_class = [each[batch[1] == n].mean() for n in range(3)]
    torch.testing.assert_close(total / count, sum(by_class) / 3)
    executor.train()
    (in_pieces := executor_for(data / "x", task, "micro_batch_size = 3")).train()
    torch.testing.assert_close(
        *(e.model.state_dict() for e in (executor, in_pieces)), atol=2e-3, rtol=0
    )


def test_balance_draws_classes_equally(data):
    (task,) = executor_for(data, 'train = "d"\nexclude = "dark/[1-5].png"\nbalance = true').tasks
    loader = tb.Loader(task.train.labels, 13, sampler=task.sampler)
    counts = Counter(label for _ in range(100) for batch in loader for label in batch.tolist())
    assert all(370 < count < 500 for count in counts.values())


def test_named_classes_spare_reading_webdatasets_labels(data, server, monkeypatch):
    monkeypatch.setattr(os, "environ", environment_for(server))
    server.put({"s/0.tar": (data / "shards/0.tar").read_bytes()})
    assert executor_for(data, 'train = "s3://bucket/s"').tasks[0].classes == ["0", "1", "2"]
    server.take_log()
    executor_for(data, f'train = "s3://bucket/s"\nclasses = {CLASSES}')
    assert logged(server, "get") == []


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ('train = "notes.txt"', "cannot tell what .*notes.txt is"),
        ('train = "nothing.zip"', "there is no file or folder"),
        ('train = "other/t.jsonl"\nimage_root = "d"', r"columns \['y'\]; name .* label_column"),
        ('train = "t.csv"\nlabel_column = "kind"', "no column 'kind'"),
        ('train = "joined.csv"', "'dark;light', whose parts .* multi_label = true"),
        ('train = "ds.zip"', "splits and not classes.*ds.zip/train"),
        ('train = "d/dark"', "the folder that has the class folders in it"),
        ('train = "d"\nvalid = "t.csv"', "overlaps its training data in 18"),
        ('train = "ids.csv"', "as image_column"),
        ('train = "d"\nblocklist = "notes.txt"', "no line of notes.txt names one"),
        ('train = "d"\nexclude = "1.png"', r"write '\*\*/1.png'"),
        ('train = "d"\ninclude = "*.jpg"', "leave nothing of train"),
        ('train = "a"\nvalid = "b"', r"not among those given: \['light'\]"),
        ('train = "d"\nclass_weights = {drak = 2}', "'drak' is not one of"),
        ('train = "d"\nstratify = true', "does nothing without valid_fraction"),
        ('train = "d"\nvalid_fraction = 0.3\ngroups = "("', "no regular expression"),
        ('train = "d"\nvalid_fraction = 0.3\ngroups = "patient"', "does not match the path"),
    ],
)
def test_mistakes_are_named(data, task, message):
    joined = b"file,label\nd/dark/0.png,dark\nd/dark/1.png,light\nd/dark/2.png,dark;light"
    make_tree(data, {"notes.txt": b"hello", "joined.csv": joined, "ids.csv": b"id,label\n1,dark"})
    with pytest.raises(tb.Error, match=message):
        executor_for(data, task).check()


def test_a_deployed_model_scores_classes_whose_names_look_like_lists(data):
    names = {"dark": "crane", "grey": "crane, bird", "light": "[other]"}
    rows = table("file,label", lambda path: f'd/{path},"{names[path.partition("/")[0]]}"')
    make_tree(data, {"odd.csv": rows})
    task = f'train = "odd.csv"\nclasses = {json.dumps(list(names.values()))}'
    model = tb.load_model(executor_for(data, task).deploy())
    assert "t/recall/crane, bird" in model.evaluate("odd.csv")
