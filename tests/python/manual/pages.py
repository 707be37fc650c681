"""Running a page's examples, with the names and the files that it takes for granted."""

import re
from pathlib import Path

import numpy as np
import torch

import hostgather as hg

ROOT = Path(__file__).resolve().parents[3]
NODES = 500
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.random((NODES, 8), np.float32), RANDOM.integers(3, size=NODES)
EDGES, IDS = RANDOM.integers(NODES, size=(2, 4000)), np.arange(0, NODES, 25)


def examples(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )


def write_files():
    np.save("node_feat.npy", X)
    np.savez("data.npz", node_feat=X, embedding=X)


def run(page, *, needs_torch_cuda=False, **given):
    """The names that the page leaves. One that needs torch's CUDA runs on the CPU if there is none."""
    write_files()
    names = {"hg": hg, "np": np, "torch": torch, "x": X.copy(), "ids": IDS, "labels": Y}
    names |= {"feats": hg.UnifiedTensor(X.copy()), "degree": np.bincount(EDGES[1], minlength=NODES)}
    names |= {"train_ids": torch.from_numpy(IDS), "edge_index": torch.from_numpy(EDGES), **given}
    for code in examples(page, "python"):
        if needs_torch_cuda and not torch.cuda.is_available():
            code = re.sub(r'f?"cuda[^"]*"', '"cpu"', code).replace('"nccl"', '"gloo"')
            code = code.replace("torch.cuda.", "torch.cpu.")
        if all(found["device"] != "cuda:1" for found in hg.devices()):
            code = code.replace('"cuda:1"', '"cuda:0"')
        exec(compile(code, page, "exec"), names)  # noqa: S102
    return names
