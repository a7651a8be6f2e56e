import pytest

import torchbucket as tb
from torchbucket.recipes import read_config

CLEAN = """\
output = "bos://bucket/运行"
epochs = 2
[tasks.pets]
recipe = "image-classification"
train = "bos://bucket/train"
"""


def read(folder, content):
    (folder / "c.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(folder / "c.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_files_as_people_save_them(tmp_path, encoding):
    assert read(tmp_path, CLEAN.replace("\n", "\r\n").encode(encoding)) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("epochs", "epoch"), "epoch: unknown key; did you mean 'epochs'"),
        (CLEAN + "vaild = 'x'", "tasks.pets.vaild: unknown key; did you mean 'valid'"),
        (CLEAN + "batch_size = 8", "tasks.pets.batch_size: belongs at the top"),
        (CLEAN.replace("2", "0"), "epochs: input should be greater than 0"),
        (CLEAN.replace("2", "true"), "epochs: input should be a valid integer"),
        (CLEAN.replace("[tasks.pets]", "[tasks]"), r"\[tasks.NAME\]"),
        (CLEAN.replace('"', "“"), "line 1.*curly quotes"),
        (CLEAN.replace("= ", "=\u00a0"), "no-break spaces"),
        (CLEAN + "[store]\nendpont = 'x'", "store.endpont: unknown key; did you mean 'endpoint'"),
        (CLEAN + "[store]\nsecret_key = 'hunter2'", "credentials file"),
        (CLEAN + "[store]\nmax_requests = 0", "max_requests must be"),
        (CLEAN + "[store]\nendpoint = 9000", "endpoint must be"),
        ("", "output: is required"),
    ],
)
def test_errors_name_the_key(tmp_path, content, message):
    with pytest.raises(tb.ConfigError, match=f"c.toml.*{message}") as caught:
        read(tmp_path, content)
    assert "hunter2" not in str(caught.value)
