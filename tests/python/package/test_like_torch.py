"""torch's tensor methods on a weight, its `.data` and `as_tensor`: torch's effect, or an error.

Each call is made on a plain tensor and on ours, and the results and the rows are compared. Then the
result is written, and then the original, to see that views are views and copies are copies.
"""

import copy
import operator
import os
import random

import numpy as np
import pytest
import torch
from torch import nn

import hostgather as hg
import hostgather.torch as hgt

pytestmark = pytest.mark.filterwarnings("ignore")

# Of about 1,500, for each kind of tensor and table.
METHODS_DRAWN = int(os.environ.get("HOSTGATHER_TEST_METHODS", "150"))
ROWS = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) + 0.25
OTHER, IDS = ROWS.flip(0).T.contiguous(), torch.tensor([2, 0])
ARGUMENTS = [
    *[(), (0,), (1,), (-1,), (2.0,), (0, 1), (1, 0), (0, 1, 2), (4, 4), (4, 2, 2), (2, 8)],
    *[(torch.float64,), (torch.float32,), (torch.int32,), ("cpu",), ("cpu", None, False, True)],
    *[(OTHER,), (OTHER, OTHER), (IDS,), (0, IDS), (1, IDS), (0, IDS, 3.0), (0, IDS, OTHER[:2])],
    *[(OTHER > 0.7,), (OTHER > 0.7, 3.0), ((2, 2), (1, 2)), ((IDS,), OTHER[:2]), (abs,)],
]
KEYS = [
    *[1, -1, np.int64(2), torch.tensor(3), True, None, ..., (), slice(None), slice(1, 4, 2)],
    *[IDS, -IDS, IDS.int()[None], [3, 3], [], np.array([1, 2]), ROWS[:, 0] > 0.7, ROWS > 0.7],
    *[(1, 2), (slice(None), 1), (..., slice(2)), (None, slice(2)), (slice(2), None), (1, IDS)],
    *[(IDS, 1), (IDS, slice(2)), (IDS, IDS), (IDS[:, None], IDS), (slice(None), IDS), (None, IDS)],
    *[([0, 1], ...), (torch.tensor(1), slice(2)), (ROWS[:, 0] > 0.7, 0), (IDS, None, [1, 2])],
]
# These tell of a tensor's identity or storage, or leave its values undefined.
NOT_ABOUT_VALUES = {
    *("data_ptr", "storage", "storage_type", "untyped_storage", "is_shared", "share_memory_"),
    *("new", "new_empty", "new_empty_strided", "resize", "resize_as", "register_hook"),
    *("register_post_accumulate_grad_hook", "grad_fn", "output_nr", "names"),
}
OPERATORS = ["add", "iadd", "mul", "imul", "isub", "itruediv", "matmul", "neg", "eq", "lt", "ipow"]


def method(name, arguments):
    def call(x):
        found = getattr(x, name)
        return found(*copy.deepcopy(arguments)) if callable(found) else found

    return f"{name}{arguments}", call


def assignment(key, value):
    return f"[{key}] = {value}", lambda x: x.__setitem__(key, value)


def torch_takes(call):
    try:
        call(ROWS.clone())
    except Exception:  # noqa: BLE001
        return False
    return True


@pytest.fixture(scope="module")
def calls():
    """Pairs of a description and a function of a tensor: all that torch takes of the above."""
    names = [name for name in dir(torch.Tensor) if name[0] != "_" and name not in NOT_ABOUT_VALUES]
    names += [f"__{name}__" for name in OPERATORS]
    methods = [
        method(name, arguments)
        for name in names
        for arguments in (ARGUMENTS if callable(getattr(torch.Tensor, name)) else [()])
    ]
    keys = [(f"[{key}]", operator.itemgetter(key)) for key in KEYS]
    keys += [assignment(key, value) for key in KEYS for value in (7, torch.tensor(7.0).double())]
    others = [
        ("deepcopy", copy.deepcopy),
        ("asarray", np.asarray),
        ("dlpack", torch.from_dlpack),
        ("as_tensor", torch.as_tensor),
        ("Parameter", nn.Parameter),
        ("cat", lambda x: torch.cat([x, OTHER])),
        ("out=", lambda x: torch.add(OTHER, 1, out=x)),
        ("copy from", lambda x: OTHER.clone().copy_(x)),
        ("foreach", lambda x: torch._foreach_add_([x], 1)),
        ("iterate", list),
        (".data =", lambda x: setattr(x, "data", OTHER.clone())),
    ]
    return [[call for call in kind if torch_takes(call[1])] for kind in (methods, keys + others)]


class Pair:
    """Our tensor and torch's with the same rows, and ways to see and change the rows of each."""

    def __init__(self, subject, table, is_writable):
        rows, self.is_writable = table[torch.arange(4)], is_writable
        if subject == "as_tensor":
            self.roots = [hgt.as_tensor(table), rows]
        else:
            self.roots = [
                home.Embedding.from_pretrained(x, freeze=not is_writable).weight
                for home, x in [(hgt, table), (nn, rows)]
            ]
        self.tensors = [root.data if subject == "data" else root for root in self.roots]

    def rows(self):
        ours, theirs = self.roots
        return ours._table[torch.arange(len(ours._table))], theirs


class Refused(Exception):
    pass


def on_both(call, pair):
    """The two results. If torch takes the call, ours must too, or raise an ordinary error."""
    results = []
    for tensor in reversed(pair):
        torch.default_generator.manual_seed(0)
        try:
            results.append(call(tensor))
        except (RuntimeError, TypeError, ValueError, IndexError, BufferError) as error:
            raise Refused from error
    return results[::-1]


def leaves(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def values_of(result):
    if isinstance(result, np.ndarray):
        return torch.from_numpy(result.copy())
    if not isinstance(result, torch.Tensor):
        return result
    result = result.detach()
    if isinstance(result, hgt.StandIn):
        result = result[torch.arange(len(result))]
    return result.to_dense().clone()


def assert_same(ours, theirs):
    ours, theirs = on_both(lambda result: [*map(values_of, leaves(result))], (ours, theirs))
    for our, their in zip(ours, theirs, strict=True):
        if isinstance(their, torch.Tensor | float | list):
            torch.testing.assert_close(our, their, equal_nan=True)
        else:
            assert our == their


def overwrite(result):
    first = leaves(result)[0]
    with torch.no_grad():
        if isinstance(first, np.ndarray):
            first[...] = 0
        else:
            first.zero_()


def edit_first_row(root):
    root.data[0] = 9


def check(call, pair):
    """Returns whether ours took the call."""
    try:
        results = on_both(call, pair.tensors)
    except Refused:
        return False
    assert_same(*pair.rows())
    has_elements = isinstance(next(iter(leaves(results[1])), None), torch.Tensor | np.ndarray)
    try:
        assert_same(*results)
        if has_elements:
            if pair.is_writable:
                on_both(edit_first_row, pair.roots)
                assert_same(*results)
            on_both(overwrite, results)
            assert_same(*pair.rows())
    except Refused:
        pass
    return True


def table_of(kind, path):
    if kind == "read-only":
        return hg.open(path)
    if kind == "owned":
        return hg.UnifiedTensor(ROWS.numpy(), copy=True)
    wrapped = hg.UnifiedTensor(ROWS.clone())
    return wrapped.quantize() if kind == "quantised" else wrapped


@pytest.mark.parametrize("kind", ["wrapped", "owned", "read-only", "quantised"])
@pytest.mark.parametrize("subject", ["weight", "weight under no_grad", "data", "as_tensor"])
def test_it_has_torchs_effect_or_raises(calls, subject, kind, tmp_path):
    np.save(tmp_path / "x.npy", ROWS.numpy())
    (methods, rest), draw = calls, random.Random(subject + kind)
    drawn = draw.sample(methods, min(METHODS_DRAWN, len(methods)))
    for _ in range(40):
        (first, before), (then, after) = draw.choice(rest), draw.choice(rest)
        # torch ignores NumPy's flag for read-only arrays.
        if first != "asarray":
            drawn.append((f"{first} then {then}", lambda x, f=before, g=after: g(f(x))))
    taken, wrong = 0, []
    for description, call in rest + [each for each in drawn if torch_takes(each[1])]:
        pair = Pair(subject, table_of(kind, tmp_path / "x.npy"), kind in ("wrapped", "owned"))
        try:
            with torch.set_grad_enabled(subject != "weight under no_grad"):
                taken += check(call, pair)
        except AssertionError as error:
            wrong.append(f"{' '.join(description.split())[:100]}: {str(error)[:60]!r}")
    assert not wrong, "\n".join(wrong)
    # To refuse everything would pass the checks above.
    assert taken >= len(KEYS)
