"""Keys appear in nothing that is shown, raised or stored."""

import logging
import traceback

import pytest
import torch
from typer.testing import CliRunner

import torchbucket as tb
from samples import number, numbered
from support import config_for, tree_of
from torchbucket.cli._main import app
from torchbucket.compat import moxing as mox
from torchbucket.testing import Fault

SECRET, TOKEN, PASSWORD = "never-show-secret", "never-show-token", "never-show-password"
KEYS = tb.Credentials("THE-KEY-ID", SECRET, TOKEN)


@pytest.mark.parametrize("scheme", ["s3", "bos"])
def test_a_whole_run_and_its_failures(server, scheme, tmp_path, monkeypatch, capfd, caplog):
    caplog.set_level(logging.DEBUG)
    server.set_credentials(KEYS.access_key_id, SECRET, TOKEN)
    server.put(numbered(8))
    config, root = config_for(server, credentials=KEYS, max_attempts=1), f"{scheme}://bucket"
    data = tb.ObjectDataset.from_prefix(f"{root}/d", transform=number, config=config)
    data.save_manifest(f"{root}/manifest")
    cached = tb.CachedDataset(data, tmp_path / "cache", min_free_bytes=0)
    task = tb.Task("t", train=cached, loss=lambda model, x: model(x[:, None].float()).mean())
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {"output": f"{root}/run", "batch_size": 4, "epochs": 1, "config": config}
    executor = tb.Executor(model, [task], optimizer=optimizer, **options)
    executor.train()
    executor.deploy()
    proxied = tb.StoreConfig(proxy=f"http://me:{PASSWORD}@127.0.0.1:1")
    things = [KEYS, config, proxied, data, cached, task, executor, tb.Loader(data, 1).state_dict()]
    shown = [*map(repr, things), repr(vars(tb.open(f"{root}/manifest", config=config)))]

    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("torchbucket.compat.moxing._access._settings", {})
    mox.file.set_auth("OTHER-KEY-ID", SECRET, server.endpoint, retry=1)
    shown.append(CliRunner().invoke(app, ["doctor", "obs://bucket"]).output)
    server.inject(Fault("error", times=None))
    for fail in (
        lambda: data[0],
        lambda: tb.copy(f"{root}/d", tmp_path / "copy", config=config),
        lambda: mox.file.read("obs://bucket/manifest"),
        lambda: tb.open(f"{scheme}://id:{SECRET}@bucket/a"),
        lambda: tb.StoreConfig(endpoint=f"https://id:{SECRET}@127.0.0.1"),
        lambda: tb.Credentials("id", f"{SECRET}\nx"),
    ):
        with pytest.raises(tb.Error) as failure:
            fail()
        shown += traceback.format_exception(failure.value)

    stored = [*map(server.get, server.keys()), *tree_of(tmp_path).values()]
    assert any(key.endswith("state.pt") for key in server.keys())
    for text in [*stored, *(each.encode() for each in [*shown, *capfd.readouterr(), caplog.text])]:
        assert b"never-show" not in text
