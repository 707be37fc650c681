"""Workers, pickles and storage that moves."""

import copy
import io
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, Dataset

import hostgather as hg


class Tables(Dataset):
    def __init__(self, tables):
        self.tables = tables

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.tables[0][index] = -1
        return [table[torch.tensor([5 + index])] for table in self.tables]


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_data_loader_workers(start, tmp_path):
    x = torch.rand(8, 3)
    np.save(tmp_path / "x.npy", x.clone())
    owned = hg.UnifiedTensor(x, copy=True)
    tables = [owned, copy.copy(owned), hg.open(tmp_path / "x.npy"), hg.UnifiedTensor(x)]
    loader = DataLoader(
        Tables(tables), batch_size=None, num_workers=1, multiprocessing_context=start
    )
    batches = [torch.cat(batch) for batch in loader]
    assert torch.equal(torch.stack(batches), x[5:7, None].expand(2, 4, 3))
    assert owned[:2].eq(-1).all(), "the worker wrote to the very same memory"
    x[7] = 3
    assert tables[3][[7]].eq(3).all()


def test_a_handle_is_small_and_shares_the_table():
    feats = hg.zeros((1 << 16, 16))
    handle = ForkingPickler.dumps(feats)
    assert len(handle) < 4096
    pickle.loads(handle)[3] = 1
    assert feats[3].all()


def test_a_wrapped_numpy_array_is_not_copied_silently():
    with pytest.warns(hg.FallbackWarning, match="copy=True"):
        sent = ForkingPickler.dumps(hg.UnifiedTensor(np.eye(3)))
    assert_array_equal(pickle.loads(sent), np.eye(3))
    with pytest.raises(ValueError, match="read-only"):
        pickle.loads(sent)[0] = 2


@pytest.mark.parametrize("x", [np.eye(5)[:, 1:3], torch.rand(4, 2).bfloat16(), np.zeros((0, 2))])
def test_files_get_the_values(x):
    for feats in (hg.UnifiedTensor(x), hg.UnifiedTensor(x, copy=True)):
        saved, pickled = io.BytesIO(), pickle.dumps(feats)
        torch.save(feats, saved)
        feats.close()
        saved.seek(0)
        for loaded in (pickle.loads(pickled), torch.load(saved, weights_only=False)):
            assert (loaded.shape, loaded.dtype, loaded[:].tolist()) == (
                x.shape,
                x.dtype,
                x.tolist(),
            )


def test_a_quantised_table_of_a_torch_tensor_stays_quantised():
    small, ids = hg.UnifiedTensor(torch.rand(4, 4)).quantize(), torch.tensor([3, 1])
    for twin in (pickle.loads(pickle.dumps(small)), copy.deepcopy(small)):
        assert twin.info()["encoding"] == "int8-rowwise" and twin.dtype == torch.float32
        assert torch.equal(twin[ids], small[ids])


FORKS = """
import os, warnings
import numpy as np, hostgather as hg

def forks_that_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            os.waitpid(os.fork() or os._exit(0), 0)
    return [str(warning.message) for warning in caught if warning.category is RuntimeWarning]

x = np.ones((1024, 1024), "f4")
harmless = hg.UnifiedTensor(x), hg.UnifiedTensor(x, "cuda:0", copy=True)
hg.UnifiedTensor(x, "cuda:0").close()
assert not forks_that_warn()
pinned = hg.UnifiedTensor(x, "cuda:0")
(message,) = forks_that_warn()
assert "4.0 MiB" in message and "copy=True" in message, message
"""


def test_the_first_fork_with_pinned_private_memory_warns(cuda):
    subprocess.run([sys.executable, "-c", FORKS], check=True)
