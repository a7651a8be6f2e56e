import contextlib
import json
import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torchbucket as tb
import training
from support import TESTS, free_port, run_python, script, started
from torchbucket._util.collectives import RankGroup
from training import assert_same_weights, batches_in, run_ranks, scores_in, succeed, train_watched

SGD = {"optimizer": "SGD", "lr": 0.1, "clip_grad_norm": 1.0, "best": "size/error"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    output = tmp_path_factory.mktemp("alone")
    return output, succeed(1, output, train_watched, output, **SGD)


@pytest.mark.parametrize(
    "options",
    [{}, {"limit": 1}, {"fsdp": True, "micro_batch_size": 1}],
    ids=["ddp", "ddp-out-of-memory", "fsdp"],
)
def test_three_ranks_compute_what_one_does(tmp_path, alone, options):
    """Some batches have fewer samples than there are ranks, and so has the test split."""
    outputs = succeed(3, tmp_path, train_watched, tmp_path, **SGD, **options)
    assert_same_weights(tmp_path, alone[0], 1e-6)
    for output in outputs:
        assert scores_in(output) == pytest.approx(scores_in(alone[1][0]), abs=1e-6)
    assert ["Epoch 3/3" in output for output in outputs] == [True, False, False]
    assert ("out of memory" in outputs[0]) == ("limit" in options)


@pytest.mark.parametrize(
    ("first", "then"), [(False, False), (True, True), (True, False), (False, True)]
)
def test_fewer_ranks_see_the_same_samples_in_the_same_order(tmp_path, first, then):
    """`first` and `then` say whether the model is sharded."""
    expected = succeed(1, tmp_path, train_watched, tmp_path / "alone")
    codes, outputs = run_ranks(3, tmp_path, train_watched, tmp_path, stop_at=9, fsdp=first)
    assert codes == [3] * 3, outputs
    steps = batches_in(succeed(2, tmp_path, train_watched, tmp_path, fsdp=then))
    assert min(steps) == 8
    for step, samples in steps.items():
        wanted = batches_in(expected)[step]
        # Under FSDP2 a rank without samples computes on some, and gives them no weight.
        assert samples[: len(wanted) if then else None] == wanted
    assert_same_weights(tmp_path, tmp_path / "alone", 1e-5)


def test_after_a_check_and_with_weights_thawed_on_the_way(tmp_path):
    options = {"optimizer": "SGD", "lr": 0.1}
    succeed(1, tmp_path, training.check_then_thaw, tmp_path / "alone", **options)
    for epochs in (1, 3):
        succeed(2, tmp_path, training.check_then_thaw, tmp_path, epochs=epochs, **options)
    assert_same_weights(tmp_path, tmp_path / "alone", 1e-6)


def test_when_one_rank_cannot_go_on_all_say_why(tmp_path):
    codes, outputs = run_ranks(3, tmp_path, train_watched, tmp_path, limit=0)
    assert codes == [1] * 3
    assert all("one sample does not fit" in output for output in outputs)


def test_out_of_memory_under_fsdp_ends_the_job(tmp_path):
    codes, outputs = run_ranks(2, tmp_path, train_watched, tmp_path, limit=2, fsdp=True)
    assert codes == [1] * 2
    assert "Set micro_batch_size below 3" in outputs[1]


@pytest.mark.parametrize("fsdp", [False, True])
def test_the_other_verbs(tmp_path, fsdp):
    (executor := training.build(tmp_path)).train()
    outputs = succeed(3, tmp_path, training.use_verbs, tmp_path, fsdp=fsdp)
    assert "train/kind: 22 samples, 0 bad\n  labels: low 8, middle 7, high 7" in outputs[0]
    rows = list(map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines()))
    expected = executor.predict(training.Points(13), task="kind")
    torch.testing.assert_close(torch.tensor(rows), torch.tensor(expected))
    deployed = tb.load_model(tmp_path / "deployed", model=training.Net())
    torch.testing.assert_close(deployed.model.state_dict(), executor.model.state_dict())


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_users_own_loader_scores_each_sample_once(tmp_path, fsdp):
    (tmp_path / "numbers").mkdir()
    for number in range(7):
        (tmp_path / f"numbers/{number}").write_text(str(number))
    scores = scores_in(succeed(3, tmp_path, training.score_own_loaders, tmp_path, fsdp)[0])
    assert (scores.pop("equal_parts/seen"), scores.pop("equal_parts/loss")) == (111111, 2.5)
    assert len(scores) == 2 * 11
    assert scores == {name: 1111111 if name.endswith("seen") else 3 for name in scores}


def test_each_rank_keeps_its_own_count_of_bad_samples(tmp_path):
    steps = training.steps_of_samples(tmp_path / "order")
    for name, later_rank, codes in [("same", 1, [1, 1]), ("other", 0, [0, 0])]:
        job = training.train_flawed, tmp_path / name, [steps[0][1], steps[6][later_rank]]
        assert run_ranks(2, tmp_path, *job, stop_at=4)[0] == [3, 3]
        found, outputs = run_ranks(2, tmp_path, *job)
        assert found == codes, outputs
        assert ("more than max_bad_samples=1" in outputs[0]) == (name == "same")


@pytest.mark.parametrize(("given", "expected"), [(1, 30), (120, 120)])
def test_a_longer_timeout_of_the_users_holds_for_our_group_too(given, expected):
    timeout = timedelta(minutes=given)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        backend = RankGroup().group._get_backend(torch.device("cpu"))
        assert backend.options._timeout == timedelta(minutes=expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"NCCL_SOCKET_IFNAME": "=ib0,ib1"}, "ib0"),
        ({"HCCL_SOCKET_IFNAME": "ib0"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^ib0"}, None),
        ({"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "eth0"}, "eth0"),
    ],
)
def test_the_network_interface_for_gloo(monkeypatch, settings, expected):
    """With a stand-in for torch.distributed, whose ranks cannot connect."""

    def new_group(**_):
        raise RuntimeError(f"refused on {os.environ.get('GLOO_SOCKET_IFNAME')}")

    monkeypatch.setattr(os, "environ", dict(settings))
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "eth0"), (2, "ib0")])
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "new_group", new_group)
    with pytest.raises(tb.Error, match=f"refused on {expected}.*set GLOO_SOCKET_IFNAME"):
        RankGroup()
    assert os.environ == settings


TORCHRUN = """
    import socket, sys
    import torch.distributed, torch.distributed.run
    node, port, *job = sys.argv[1:]
    if node == "0":  # torchrun then shares this server, where its own would listen everywhere
        listener = socket.create_server(("127.0.0.1", int(port)))
        store = torch.distributed.TCPStore(
            "127.0.0.1", int(port), is_master=True, wait_for_workers=False, multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
    torch.distributed.run.main([
        "--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={2 - int(node)}",
        "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}", *job,
    ])
"""


@pytest.mark.slow
def test_two_torchrun_nodes(tmp_path, server, config):
    job = [free_port(), TESTS / "training.py", "bos://bucket/run"]
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(started([*script(TORCHRUN), n, *job], server)) for n in (0, 1)]
        for node in nodes:
            stack.callback(node.wait, 40)
            stack.callback(node.terminate)  # torchrun then ends its ranks too
        outputs = [node.communicate(timeout=130)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], "\n".join(outputs)
    succeed(3, tmp_path, training.train, tmp_path, dropout=0.2, noise=0.1)
    weights = tb.load("bos://bucket/run/model.pt", config=config)
    torch.testing.assert_close(weights, tb.load(tmp_path / "model.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group(ranks.group)"])
def test_no_thread_of_ours_is_left_in_gloo_at_exit(server, ending):
    source = f"""
        import atexit, os, torch.distributed as dist
        from support import wait_until
        count_threads = lambda: len(os.listdir("/proc/self/task"))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        before = count_threads()
        atexit.register(lambda: [wait_until(lambda: count_threads() <= before), print("ended")])
        from torchbucket._util.collectives import RankGroup
        (ranks := RankGroup()).each(int)
        {ending}
    """
    assert "ended\n" in run_python(script(source), server)
