"""The same calls through the real packages and through ours. Run it with scripts/test-peers."""

import json
import subprocess

import pytest

from archives import tarred, zipped
from support import TESTS, environment_for, make_tree, tree_of

pytestmark = pytest.mark.peers

PEERS = TESTS.parent / ".venv-peers/bin/python"
MIGRATING = (TESTS.parent / "docs/guides/moving.md").read_text()
OBJECTS = {
    **{f"flat/{n}.txt": b"%d" % n for n in range(5)},
    **{"flat/.hidden": b"h", "flat/猫 +%.txt": b"c", "tree/a/1": b"1", "tree/b": b"2"},
    **{"marked/": b"", "marked/a": b"a", "marked/empty": b"", "digits": b"0123456789ab"},
}
FLAT = sorted(key for key in OBJECTS if key.startswith("flat/"))
RAISES = "raises the store's"
# For each call that differs: its row in the migration page, and our result.
OF_BOTH = {
    "failed writing": ("The body of `with writer(...)` raises", "good"),
    "opening what is missing": ("`reader()` of a missing object", RAISES),
}
IN_SUBFOLDERS, MISSING = "A prefix whose objects are in subfolders", "Reading a missing object"
DIFFERENCES = {
    "s3torchconnector": OF_BOTH,
    "bostorchconnector": {
        **OF_BOTH,
        "string prefix": (IN_SUBFOLDERS, [["bucket", k, OBJECTS[k].decode()] for k in FLAT]),
        "subfolders": (IN_SUBFOLDERS, [["bucket", "tree/a/1", "1"], ["bucket", "tree/b", "2"]]),
        "missing object": (MISSING, RAISES),
        "reading what is missing": (MISSING, RAISES),
        "removing": (MISSING, RAISES),
        "sharded objects": ("Sharding over workers", FLAT[1:6]),
        "hints": ("`range_based`", [["bucket", "flat/0.txt", "0"]] * 3),
    },
}
# The real one's sharding also repeats objects of a prefix, in some runs.
UNSTEADY = {"bostorchconnector": {"stream in workers": FLAT, "sharded prefix": FLAT}}


def results_in(output):
    return json.loads(output.partition("RESULTS ")[2].partition("\n")[0])


def by_the_real_one(server, *arguments, **variables):
    variables = environment_for(server) | variables
    done = subprocess.run([PEERS, *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return results_in(done.stdout)


@pytest.mark.parametrize("package", DIFFERENCES)
def test_connectors(server, run, package):
    server.put(OBJECTS)
    script = TESTS / "compat/scripts/connector_calls.py"
    run(script, package, "ours", "ours")
    theirs = by_the_real_one(server, script, package, "theirs", "ours")
    ours = results_in(run(script, package, "ours", "theirs"))
    for title, result in UNSTEADY.get(package, {}).items():
        assert (ours.pop(title), sorted(set(theirs.pop(title)))) == (result, result)
    differing = {title: ours[title] for title in ours if ours[title] != theirs[title]}
    assert differing == {title: result for title, (_, result) in DIFFERENCES[package].items()}
    assert all(f"| {row}" in MIGRATING for row, _ in DIFFERENCES[package].values())
    assert theirs["the other's checkpoints"] == [[[[0, 1, 2], [3, 4, 5]], 7]] * 4


@pytest.mark.parametrize("unpack", ["true", "false"])
def test_c2net_in_mount_mode(server, run, tmp_path, unpack):
    source = """if True:
        import json, os, c2net.context as c
        found = vars(c.prepare()) | {"uploads": [c.upload_output(), c.upload_c2net()]}
        print("RESULTS", json.dumps(found).replace(os.environ["ROOT"], ""))
    """
    (script := tmp_path / "job.py").write_text(source)
    files = {
        "DATASET/a.zip": zipped({"x/1": b"1"}),
        "DATASET/b.tar.gz": tarred({"2": b"2"}, "w:gz"),
        "DATASET/sub/c.zip": zipped({"3": b"3"}),
        "PRETRAIN_MODEL/m.zip": zipped({"w": b"4"}),
        "CODE/master.zip": zipped({"repo/train.py": b"5"}),
    }

    def variables(root):
        names = ["DATASET", "PRETRAIN_MODEL", "CODE", "OUTPUT", "TENSORBOARD"]
        paths = {f"LOCAL_{n}_PATH": f"{root}/{n}" + "/" * (n == "DATASET") for n in names}
        switches = {f"{name}_NEED_UNZIP": unpack for name in names[:3]}
        return (
            {"ROOT": str(make_tree(root, files)), "DATA_DOWNLOAD_METHOD": "MOUNT"}
            | paths
            | switches
        )

    theirs = by_the_real_one(server, script, **variables(tmp_path / "theirs"))
    assert results_in(run(script, **variables(tmp_path / "ours"))) == theirs
    expected = {k: v for k, v in tree_of(tmp_path / "theirs").items() if "_cache_file" not in k}
    ours = {k: v for k, v in tree_of(tmp_path / "ours").items() if not k.endswith(".torchbucket")}
    assert ours == expected | ({"PRETRAIN_MODEL/m/w": b"4"} if unpack == "true" else {})
    folders = [sorted(p.name for p in (tmp_path / s).glob("[!.]*")) for s in ("ours", "theirs")]
    assert folders[0] == folders[1]
    assert "| Model archives in mount mode" in MIGRATING
    assert "| Running again" in MIGRATING
