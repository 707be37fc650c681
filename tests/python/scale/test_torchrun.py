"""The training examples on two ranks."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import hostgather as hg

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


def test_links_are_learnt_on_shards_and_the_saved_shards_score_the_same(tmp_path):
    options = ["--epochs=8", "--negatives=100", "--batch-size=499", "--validate-every=0"]
    trained = torchrun(tmp_path, "train_links.py", *options).splitlines()
    assert "ranks: 2" in trained[1] and float(trained[-1].split()[2]) > 0.15
    assert torchrun(tmp_path, "train_links.py", "--evaluate").splitlines()[-1] == trained[-1]


def test_a_dlrm_resumes_on_another_number_of_ranks_to_one_processs_numbers(
    tmp_path, monkeypatch, capsys
):
    options = ["--rows=1000", "--batch-size=201", "--device=cpu"]

    def alone(*more):
        monkeypatch.setattr(sys, "argv", ["train_dlrm.py", *options, *more])
        runpy.run_path(str(EXAMPLES / "train_dlrm.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(EXAMPLES)
    alone("--steps=3")
    assert "ranks: 2" in torchrun(tmp_path, "train_dlrm.py", *options, "--steps=6")
    assert "from step 6" in alone("--steps=9")
    alone("--steps=9", "--checkpoint=unbroken")
    resumed, unbroken = hg.FeatureStore.open("dlrm_model"), hg.FeatureStore.open("unbroken")
    assert list(resumed) == list(unbroken) and len(resumed) == 2 * 26 + 1
    for name in set(resumed) - {"checkpoint.pt"}:
        np.testing.assert_allclose(resumed[name][:], unbroken[name][:], rtol=1e-3, atol=1e-5)
    assert float(alone("--steps=150").split()[-1]) < 0.3
