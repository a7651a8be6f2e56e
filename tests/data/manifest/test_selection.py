import pytest
from typer.testing import CliRunner

import torchbucket as tb
from archives import zipped
from support import make_tree, tree_of
from torchbucket.cli._main import app

FILES = ["daisy/1.jpg", "daisy/a[1].jpg", "daisy2/1.jpg", "rose/old/2.jpg", "top.jpg"]


@pytest.fixture(params=["bucket", "archive"])
def left_out(request, server, config):
    files = dict.fromkeys(FILES, b"1")
    server.put({f"d/{name}": data for name, data in files.items()} | {"a.zip": zipped(files)})

    def make(**patterns):
        if request.param == "archive":
            return tb.ObjectDataset.from_archive("s3://bucket/a.zip", config=config, **patterns)
        return tb.ObjectDataset.from_prefix("s3://bucket/d", config=config, **patterns)

    def find(**patterns):
        return sorted({*FILES} - {item.key.partition("/")[2] for item in make(**patterns)})

    find.items = list(make())
    return find


def test_an_items_key_or_uri_excludes_it(left_out):
    for name, item in zip(FILES, left_out.items, strict=True):
        for pattern in (item.key, item.uri, name):
            assert left_out(exclude=[pattern]) == [name]


def test_a_folders_name_stands_for_what_is_in_it(left_out):
    for pattern in (
        "daisy",
        "Daisy/",
        "./daisy",
        "/daisy",
        "daisy\\*",
        "dais?",
        "*sy",
        "{daisy,x}",
    ):
        assert left_out(exclude=pattern) == FILES[:2]
    for pattern in ("rose/old", "*/old", "**/old"):
        assert left_out(exclude=pattern) == [FILES[3]]
    assert left_out(include=["daisy", "top.*"]) == FILES[2:4]
    assert left_out(exclude=["*.txt", "*/d/*", "notes/*"]) == []


@pytest.mark.parametrize("pattern", ["old", "2.jpg", "old/*", "a*.jpg"])
def test_a_pattern_for_another_depth_stops_and_shows_the_right_one(left_out, pattern):
    with pytest.raises(tb.ConfigError, match="matches nothing") as caught:
        left_out(exclude=["daisy2", pattern])
    assert str(caught.value).endswith(f"write '**/{pattern}'")
    assert len(left_out(exclude=f"**/{pattern}")) == 1


def test_a_path_from_the_working_directory_stops_and_shows_the_right_pattern(tmp_path):
    make_tree(tmp_path / "d", dict.fromkeys(FILES, b"1"))
    with pytest.raises(tb.ConfigError, match="write 'daisy'"):
        tb.ObjectDataset.from_prefix(tmp_path / "d", exclude="./d/daisy")


def test_a_name_that_is_nowhere_is_reported(left_out):
    with pytest.warns(UserWarning, match=r"nothing to exclude by the names \['dasiy'\]"):
        assert left_out(exclude=["dasiy", "rose"]) == [FILES[3]]


def test_copying_and_removing_stop_before_they_touch_a_file_that_was_meant(tmp_path):
    source = make_tree(tmp_path / "d", dict.fromkeys(FILES, b"1"))

    def remove(pattern):
        arguments = ["rm", "-r", str(source), "--exclude", pattern]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    for action in (remove, lambda pattern: tb.copy(source, tmp_path / "copy", exclude=pattern)):
        with pytest.raises(tb.ConfigError, match=r"write '\*\*/old'"):
            action("old")
    assert sorted(tree_of(tmp_path)) == [f"d/{name}" for name in FILES]
    tb.copy(source, tmp_path / "copy", exclude=["daisy", source / "top.jpg", ".git"])
    assert sorted(tree_of(tmp_path / "copy")) == FILES[2:4]
    remove("daisy")
    assert sorted(tree_of(source)) == FILES[:2]
