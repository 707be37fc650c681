"""`Embedding` and `EmbeddingBag`, beside torch's own: results, gradients, errors and moves."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt

X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([1, 2, 2, 9, 0, 2, 5])
OFFSETS = torch.tensor([0, 1, 3, 3])
WEIGHTS = torch.linspace(-1, 2, 7)

# The kind of module, its options, and the arguments of a call.
CASES = [
    ("Embedding", {}, (IDS,)),
    ("Embedding", {"padding_idx": -8}, (IDS[:6].int().view(2, 3).T,)),
    ("Embedding", {}, (IDS[0],)),
    ("Embedding", {}, (IDS[:0],)),
    ("EmbeddingBag", {"mode": "sum"}, (IDS, OFFSETS, WEIGHTS)),
    ("EmbeddingBag", {"mode": "sum", "padding_idx": 2}, (IDS[None], None, WEIGHTS[None])),
    ("EmbeddingBag", {"mode": "sum"}, (IDS[:0], OFFSETS[:1])),
    *(
        ("EmbeddingBag", {"mode": mode, **options}, arguments)
        for mode in ("sum", "mean", "max")
        for options, arguments in [
            ({}, (IDS, OFFSETS)),
            ({"padding_idx": 2}, (IDS.int(), OFFSETS.int())),
            ({"include_last_offset": True}, (IDS, torch.tensor([0, 2, 2, 7]))),
            ({"include_last_offset": True, "padding_idx": 0}, (IDS[1:].view(3, 2),)),
        ]
    ),
]


def pair(kind="Embedding", freeze=False, **options):
    """Our module and torch's, with the same rows."""
    return [getattr(home, kind).from_pretrained(X.clone(), freeze, **options) for home in (hgt, nn)]


def backward(result):
    (result * torch.arange(result.numel()).view(result.shape).cos()).sum().backward()


@pytest.fixture(params=["read-only", "disk", "shared", "quantised"])
def frozen_table(request, tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    if request.param == "quantised":
        return hg.open(tmp_path / "x.npy").quantize()
    return hg.open(tmp_path / "x.npy", residency=request.param.replace("read-only", "map"))


@pytest.mark.parametrize("kind, options, arguments", CASES)
def test_results_and_gradients_are_torchs(kind, options, arguments):
    ours, theirs = pair(kind, **options)
    for _ in range(2):
        results = [module(*arguments) for module in (ours, theirs)]
        assert type(results[0]) is torch.Tensor
        assert_close(*results)
        for result in results:
            backward(result.mul_(2))
        assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)
    frozen = pair(kind, freeze=True, **options)[0](*arguments)
    assert not frozen.requires_grad
    assert_close(frozen, theirs(*arguments))


def test_lookups_of_every_kind_add_up_in_one_gradient():
    gradients = []
    for module in pair():
        weight, total = module.weight, 0
        for kind, options, (ids, *rest) in CASES:
            offsets, weights = (*rest, None, None)[:2]
            if kind == "Embedding":
                total += F.embedding(ids, weight, **options).sin().sum()
            else:
                bags = F.embedding_bag(ids, weight, offsets, per_sample_weights=weights, **options)
                total += bags.sin().sum()
        total += (
            weight[IDS - 4].sum() + weight[3].sum() + weight[2:9:3].sum() + weight[[1, -1]].sum()
        )
        (total + weight.index_select(0, IDS).sum()).backward()
        gradients.append(weight.grad.to_dense())
    assert_close(*gradients)


@pytest.mark.parametrize("freeze", [False, True])
def test_per_sample_weights_get_their_gradient(freeze):
    gradients = []
    for module in pair("EmbeddingBag", freeze, mode="sum", padding_idx=9):
        weights = WEIGHTS.clone().requires_grad_()
        backward(module(IDS, OFFSETS, weights))
        gradients.append([weights.grad, None if freeze else module.weight.grad.to_dense()])
    assert_close(*gradients)


def test_a_gradient_outlives_the_buffers_that_it_came_from():
    (ours, theirs), ids, gradient = pair(), IDS.clone(), torch.ones(7, 4)
    for module in (ours, theirs):
        module(ids).backward(gradient)
    ids.zero_(), gradient.zero_()
    assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_seed_gives_torchs_first_rows(kind):
    modules = []
    for home in (hgt, nn):
        torch.manual_seed(3)
        modules.append(getattr(home, kind)(50, 6, padding_idx=-1, dtype=torch.float64))
    assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
    assert isinstance(modules[0], getattr(nn, kind)) and repr(modules[0]) == repr(modules[1])


@pytest.mark.parametrize(
    "initialise",
    [
        lambda weight: nn.init.xavier_uniform_(weight),
        lambda weight: nn.init.trunc_normal_(weight),
        lambda weight: weight.data.uniform_(-1, 1).mul_(3),
        lambda weight: weight.data[2].zero_(),
        lambda weight: weight.data.copy_(-X),
        lambda weight: weight.data.__setitem__(IDS, 7),
        lambda weight: setattr(weight, "data", -X),
    ],
)
def test_the_usual_ways_to_set_a_weight_reach_the_table(initialise):
    ours, theirs = pair()
    for module in (ours, theirs):
        torch.manual_seed(0)
        initialise(module.weight)
    assert torch.equal(ours.table[:], theirs.weight) and not torch.equal(theirs.weight, X)
    assert torch.equal(ours.weight, theirs.weight)
    assert np.array_equal(ours.weight.detach().cpu().numpy(), theirs.weight.detach())


def test_setting_a_weight_keeps_a_cache_true(cuda):
    module = hgt.Embedding.from_pretrained(hg.zeros((10, 4)))
    assert module.table.cache(1 << 20, device="cuda:0") == 10
    for change in (nn.init.ones_, lambda _: module.load_state_dict({"weight": X})):
        change(module.weight)
        rows = module.table.gather(np.arange(10), device="cuda:0")
        assert torch.equal(torch.from_dlpack(rows.copy_to("cpu")), module.weight)


@pytest.mark.parametrize("bad", [-1, -10, 10, -(2**31)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_id_out_of_range_is_an_index_error(bad, dtype):
    ids, x = torch.tensor([[3, bad]], dtype=dtype), hgt.as_tensor(hg.UnifiedTensor(X))
    calls = [pair(kind)[0] for kind in ("Embedding", "EmbeddingBag")]
    for call in [*calls, lambda ids: F.embedding(ids, x), lambda ids: F.embedding_bag(ids, x)]:
        with pytest.raises(IndexError, match=f"id {bad} at position 1"):
            call(ids)


@pytest.mark.parametrize(
    "options, arguments",
    [
        ({}, (IDS,)),
        ({}, (IDS[None], OFFSETS)),
        ({}, (IDS[None, None],)),
        ({}, (IDS.float(), OFFSETS)),
        ({}, (IDS, OFFSETS + 1)),
        ({}, (IDS, OFFSETS * 4)),
        ({}, (IDS, OFFSETS, WEIGHTS)),
        ({"mode": "sum"}, (IDS, OFFSETS, WEIGHTS[1:])),
        ({"mode": "median"}, (IDS, OFFSETS)),
    ],
)
def test_bad_bags_raise_what_torch_raises(options, arguments):
    ours, theirs = pair("EmbeddingBag", **options)
    with pytest.raises(Exception) as expected:
        theirs(*arguments)
    with pytest.raises(expected.type):
        ours(*arguments)


@pytest.mark.parametrize("kind", [hgt.Embedding, hgt.EmbeddingBag])
@pytest.mark.parametrize("option", ["max_norm", "scale_grad_by_freq"])
def test_a_missing_option_is_refused_by_name(kind, option):
    with pytest.raises(ValueError, match=option):
        kind(10, 4, **{option: 1})


def test_a_new_type_changes_the_results_and_not_the_table():
    rows = X.clone()
    model = nn.Sequential(hgt.EmbeddingBag.from_pretrained(rows, freeze=False), nn.Linear(4, 1))
    weight, optimizer = model[0].weight, hgt.optim.SGD(model.parameters(), lr=1)
    model(IDS[None]).backward()
    model.to(torch.bfloat16)
    assert model[0].weight is weight and weight.dtype == weight.grad.dtype == torch.bfloat16
    assert torch.equal(model[0](IDS[None]), X[IDS].mean(0, keepdim=True).bfloat16())
    model(IDS[None]).backward()
    optimizer.step()
    assert model[0].table.dtype == torch.float32 and (rows != X).any(1).sum() == 5
    assert torch.equal(model.float()[0](IDS[:, None]), rows[IDS])


def test_a_move_maps_the_table_and_leaves_it_on_the_host(cuda, monkeypatch):
    # The simulator is no driver for torch, which may still label a tensor that has no memory.
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    module = hgt.Embedding.from_pretrained(hg.UnifiedTensor(X.numpy().copy()))
    weight, table = module.weight, module.table
    weight.move(torch.device("cuda:1"), torch.float32)
    assert module.weight is weight and weight.is_cuda and module.table is table
    assert [mapping["device"] for mapping in table.info()["mappings"]] == ["cuda:1"]
    assert table.cache(1 << 20) == len(X) and torch.equal(module.state_dict()["weight"], X)

    # What torch would bring from the GPU is a copy.
    saved = module.state_dict()["weight"]
    copies = [saved.cpu(), saved.detach().to("cpu"), weight.detach().cpu(), copy.deepcopy(saved)]
    saved.to(torch.float32).zero_()
    assert all(torch.equal(rows, X) for rows in copies) and not table[:].any()
    assert type(pickle.loads(pickle.dumps(saved))) is torch.Tensor


def test_a_frozen_module_stands_on_any_table(frozen_table):
    rows = torch.from_numpy(frozen_table[np.arange(10)])
    for kind, options, arguments in CASES:
        ours = getattr(hgt, kind).from_pretrained(frozen_table, **options)
        assert_close(
            ours(*arguments), getattr(nn, kind).from_pretrained(rows, **options)(*arguments)
        )
    assert ours.table is frozen_table and torch.equal(ours.weight[3], rows[3])
    with pytest.raises(ValueError, match="freeze=True"):
        hgt.Embedding.from_pretrained(frozen_table, freeze=False)
    with pytest.raises(RuntimeError, match="read-only"):
        nn.init.zeros_(ours.weight)


def test_a_table_that_takes_no_writes_is_read_whole_and_never_copied_with_its_module(frozen_table):
    module, rows = hgt.Embedding.from_pretrained(frozen_table), frozen_table[torch.arange(10)]
    assert_close(X @ module.weight.T, X @ rows.T)
    assert_close(F.linear(X, module.weight), X @ rows.T)
    assert copy.deepcopy(module).table is frozen_table


def test_tying_to_a_dense_layer_is_refused_and_to_another_of_ours_is_not():
    module, linear, bags = pair()[0], nn.Linear(4, 10), hgt.EmbeddingBag(10, 4, mode="sum")
    with pytest.raises(TypeError, match="tied to a dense layer"):
        module.weight = linear.weight
    linear.weight = bags.weight = module.weight
    for use in (
        linear,
        lambda x: x @ module.weight.T,
        lambda _: module.weight.norm(),
        lambda x: x.clone().__setitem__(slice(None), module.weight),
    ):
        with pytest.raises(RuntimeError, match="tied to a dense layer"):
            use(X)
    (module(IDS).sum() + bags(IDS[None]).sum()).backward()
    assert module.weight.grad.to_dense()[:, 0].tolist() == (2 * IDS.bincount()).tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_a_table_of_its_own_and_keeps_its_ties(duplicate):
    model = nn.ModuleList([pair()[0], hgt.EmbeddingBag(10, 4)]).half()
    model[1].weight = model[0].weight
    twin = duplicate(model)
    assert len(list(twin.parameters())) == 1 and torch.equal(twin[0](IDS), X[IDS].half())
    twin[0](IDS).sum().backward()
    hgt.optim.SGD(twin.parameters(), lr=1).step()
    assert torch.equal(model[0].table[:], X) and torch.equal(twin[1].table[9], X[9] - 1)


@pytest.mark.parametrize("kind, options, arguments", CASES[4:])
def test_as_tensor_serves_embedding_bag(kind, options, arguments):
    ids, offsets, weights = (*arguments, None, None)[:3]
    results = [
        F.embedding_bag(ids, x, offsets, per_sample_weights=weights, **options)
        for x in (hgt.as_tensor(hg.UnifiedTensor(X.numpy())), X)
    ]
    assert_close(*results)


def test_inference_mode_jagged_ids_and_functional_calls():
    module, bags = pair()[0], pair("EmbeddingBag")[0]
    with torch.inference_mode():
        assert torch.equal(module(IDS), X[IDS]) and torch.equal(module.weight.detach(), X)
    jagged = torch.nested.nested_tensor_from_jagged(IDS, torch.tensor([0, 2, 7]))
    assert torch.equal(module(jagged).unbind()[1], X[IDS[2:]])
    assert_close(bags(jagged)[1], X[IDS[2:]].mean(0))
    assert torch.equal(torch.func.functional_call(module, {"weight": -X}, IDS), -X[IDS])


def test_a_write_to_a_gradient_is_refused_and_not_lost():
    module = pair()[0]
    module(IDS).sum().backward()
    for write in (lambda grad: grad[2].zero_(), lambda grad: grad.index_fill_(0, IDS, 0)):
        with pytest.raises(RuntimeError, match="is not supported with the gradient"):
            write(module.weight.grad)
    module.weight.grad.data = module.weight.grad.data / 2
    assert module.weight.grad.to_dense()[:, 0].tolist() == (IDS.bincount() / 2).tolist()


def test_a_lookup_in_the_bare_weight_keeps_its_gradient_when_compiled():
    def total(weight):
        return F.embedding(IDS, weight).sum() + weight[IDS].sin().sum()

    ours, theirs = pair()
    torch.compile(total, backend="aot_eager")(ours.weight).backward()
    total(theirs.weight).backward()
    assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)


class Everything(nn.Module):
    def __init__(self, home, freeze):
        super().__init__()
        self.rows = home.Embedding.from_pretrained(X.clone(), freeze, padding_idx=2)
        self.means = home.EmbeddingBag.from_pretrained(X.clone(), freeze, include_last_offset=True)
        self.maxima = home.EmbeddingBag.from_pretrained(X.clone(), freeze, mode="max")

    def forward(self, ids, offsets):
        twice = self.rows(ids) + self.rows(ids)
        return torch.cat([twice, self.means(ids, offsets), self.maxima(ids[None])])


@pytest.mark.parametrize("freeze, dtype", [(False, torch.float32), (True, torch.bfloat16)])
def test_a_whole_graph_compiles_and_trains(freeze, dtype):
    ours, theirs = Everything(hgt, freeze).to(dtype), Everything(nn, freeze)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for ids, offsets in [(IDS, [0, 3, 7]), (IDS[2:], [0, 1, 1, 5])]:
        result, expected = (model(ids, torch.tensor(offsets)) for model in (compiled, theirs))
        assert_close(result, expected.to(dtype))
        assert result.requires_grad != freeze
        if not freeze:
            backward(result), backward(expected)
            for our, their in zip(ours.parameters(), theirs.parameters(), strict=True):
                assert_close(our.grad.to_dense(), their.grad)
    with pytest.raises(IndexError, match="id -1"):
        compiled(-IDS, torch.tensor([0, 3, 7]))


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_short_last_offset_is_refused(mode, is_trained):
    bags = hgt.EmbeddingBag(4, 2, mode=mode, include_last_offset=True).requires_grad_(is_trained)
    with pytest.raises(RuntimeError, match="must be the number of ids"):
        bags(torch.arange(4), torch.tensor([0, 1, 2]))
