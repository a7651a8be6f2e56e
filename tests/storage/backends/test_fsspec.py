import pytest
from fsspec.implementations.local import LocalFileSystem

import torchbucket as tb
from support import read, write


def test_names_are_no_patterns_and_a_folder_is_not_replaced(tmp_path):
    root, names = f"memory://{tmp_path.name}", ["a[1].txt", "d/star*", "what?.txt"]
    for name in names:
        write(f"{root}/{name}", name.encode())
    assert [item.read().decode() for item in tb.ObjectDataset.from_prefix(root)] == names
    with pytest.raises(tb.StoreError, match="is a folder"):
        write(f"{root}/d", b"")


def test_a_linked_folder_is_not_passed_over_in_silence(tmp_path):
    write(tmp_path / "real/a", b"1")
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(tb.ConfigError, match="link is a link to a folder"):
        tb.ObjectDataset.from_prefix(f"local://{tmp_path}")


def test_a_password_is_refused_unseen():
    with pytest.raises(tb.ConfigError, match="FSSPEC_SFTP_PASSWORD") as caught:
        read("sftp://me:hunter2@127.0.0.1/a")
    assert "hunter2" not in str(caught.value)


def test_a_file_that_is_being_written_is_not_listed(tmp_path, monkeypatch):
    root, seen = f"local://{tmp_path}/from", []
    write(f"{root}/whole", b"1")
    move = LocalFileSystem.mv

    def copy_then_move(*arguments):
        seen.extend(tb.copy(root, tmp_path / "to", dry_run=True).planned)
        move(*arguments)

    monkeypatch.setattr(LocalFileSystem, "mv", copy_then_move)
    write(f"{root}/new", b"2")
    assert [source for source, _ in seen] == [f"{root}/whole"]
