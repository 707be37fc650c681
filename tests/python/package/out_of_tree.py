"""Indexes a table with ids on a torch device that is defined here, in Python."""

import warnings

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import hostgather as hg

_setup_privateuseone_for_python_backend("toy")


def toy(values):
    tensor = torch._C._acc.create_empty_tensor(values.shape, values.dtype)
    tensor.values_on_host = values
    return tensor


@torch.library.impl("aten::empty_strided", "privateuseone")
def empty_strided(size, stride, dtype=None, **_):
    return toy(torch.empty(size, dtype=dtype))


@torch.library.impl("aten::detach", "privateuseone")
def detach(tensor):
    return toy(tensor.values_on_host)


@torch.library.impl("aten::_copy_from", "privateuseone")
def copy_from(source, target, non_blocking=False):
    getattr(target, "values_on_host", target).copy_(getattr(source, "values_on_host", source))
    return target


x = torch.rand(6, 3)
ids = torch.tensor([5, 0]).to("toy")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    feats = hg.UnifiedTensor(x, "toy")
    for rows in (feats[ids], feats.gather(ids), feats.gather([5, 0], device="toy")):
        assert rows.device == ids.device and torch.equal(rows.cpu(), x[[5, 0]])
    assert torch.equal(feats[ids, :2].cpu(), x[[5, 0], :2])
    feats[ids] = torch.ones(2, 3).to("toy")
assert x[[5, 0]].eq(1).all()
assert [warning.category for warning in caught] == [hg.FallbackWarning], caught
print(feats.info()["mappings"][0]["route"])
