"""The training examples on two ranks."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import hostgather as hg
import hostgather.torch as hgt

EXAMPLES = Path(__file__).parents[3] / "examples"


def torchrun(folder, example, *options):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [EXAMPLES / example, "--device=cpu", *options]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=240)


def test_shared_and_sharded_features_train_the_same_model(tmp_path):
    labels, ids = np.arange(300) % 3, np.arange(300)
    np.savez(
        tmp_path / "graph.npz",
        features=np.float32(np.eye(3)[labels] + np.random.default_rng(0).normal(0, 0.3, (300, 3))),
        labels=labels,
        edge_index=np.stack([ids, (ids + 3) % 300]),
        train_idx=ids[:200],
        # One rank gets none of these.
        valid_idx=ids[200:201],
        test_idx=ids[201:],
    )
    losses = []
    for option, place in [("--residency=shared", "shared"), ("--sharded", "sharded")]:
        options = ["graph.npz", "--check-rows", option, "--epochs=3", "--batch-size=8"]
        output = torchrun(tmp_path, "train_graphsage.py", *options)
        assert f"ranks: 2, features: {place}" in output and "bit for bit" in output
        assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 90
        losses.append(re.findall(r"loss (\S+)", output))
    assert len(losses[0]) == 3 and losses[0] == losses[1]


@pytest.fixture
def alone(tmp_path, monkeypatch, capsys):
    """Runs an example in this process, and gives what it printed."""

    def run(example, *options):
        monkeypatch.setattr(sys, "argv", [example, "--device=cpu", *options])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(EXAMPLES)
    return run


def test_links_are_learnt_on_two_ranks_and_score_the_same_in_one_process(tmp_path, alone):
    options = ["--negatives=100", "--batch-size=499", "--validate-every=0"]
    torchrun(tmp_path, "train_links.py", *options, "--epochs=2", "--table=file")
    trained = torchrun(tmp_path, "train_links.py", *options, "--epochs=8").splitlines()
    assert "ranks: 2" in trained[1] and "resuming after epoch 2" in trained[2]
    assert float(trained[-1].split()[2]) > 0.15
    assert alone("train_links.py", "--evaluate").splitlines()[-1] == trained[-1]


def test_the_stores_that_the_first_releases_ranks_wrote_are_joined(tmp_path, alone):
    from links import checkpoints

    rows = torch.arange(10.0).view(5, 2)
    # The second rank was killed before its third turn.
    for rank, turn in [(0, 2), (0, 3), (1, 1), (1, 2)]:
        own = hgt.as_tensor(hg.UnifiedTensor(turn * rows[rank::2]))
        state = {
            "turn": turn,
            "model": {f"entities.weight_remainder_{rank}_of_2": own},
            "optimizers": [{"state": {0: {"sum": own, "step": turn}}}],
        }
        hgt.save(state, hg.FeatureStore.create(f"rank-{rank}-of-2-{'ab'[turn % 2]}"))
    saved = checkpoints.latest(tmp_path)
    torch.testing.assert_close(saved["model"], {"entities.weight": 2 * rows})
    torch.testing.assert_close(saved["optimizers"][0]["state"][0], {"sum": 2 * rows, "step": 2})


def test_a_dlrm_resumes_on_another_number_of_ranks_to_one_processs_numbers(tmp_path, alone):
    dlrm = ["train_dlrm.py", "--rows=1000", "--batch-size=201"]
    alone(*dlrm, "--steps=3")
    assert "ranks: 2" in torchrun(tmp_path, *dlrm, "--steps=6")
    assert "from step 6" in alone(*dlrm, "--steps=9")
    alone(*dlrm, "--steps=9", "--checkpoint=unbroken")
    resumed, unbroken = hg.FeatureStore.open("dlrm_model"), hg.FeatureStore.open("unbroken")
    assert list(resumed) == list(unbroken) and len(resumed) == 2 * 26 + 1
    for name in set(resumed) - {"checkpoint.pt"}:
        np.testing.assert_allclose(resumed[name][:], unbroken[name][:], rtol=1e-3, atol=1e-5)
    assert float(alone(*dlrm, "--steps=100").split()[-1]) < 0.3
