"""The collections, against a loop over torch's modules, which is what TorchRec's are."""

import copy
import gc
import io
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt
from hostgather.torch import JaggedTensor, KeyedJaggedTensor, KeyedTensor

ROWS = {"history": 40, "unused": 1000, "user": 9, "item": 40}
NAMES = ["user@users", "item", "history", "user@biases"]


def configs(kind=hgt.EmbeddingBagConfig, **for_items):
    return [
        kind(9, 4, "users", feature_names=["user"]),
        kind(40, 6, "goods", feature_names=["item", "history"], **for_items),
        kind(9, 1, "biases", feature_names=["user"], weight_init_min=1, weight_init_max=2),
    ]


class Loop(nn.Module):
    def __init__(self, tables, is_weighted=False):
        super().__init__()
        self.tables, self.is_weighted = tables, is_weighted
        self.is_pooled = isinstance(tables[0], hgt.EmbeddingBagConfig)
        modules = nn.ModuleDict()
        self.add_module("embedding_bags" if self.is_pooled else "embeddings", modules)
        for table in tables:
            shape = table.num_embeddings, table.embedding_dim
            if self.is_pooled:
                mode = table.pooling.value.lower()
                modules[table.name] = nn.EmbeddingBag(*shape, mode=mode, include_last_offset=True)
            else:
                modules[table.name] = nn.Embedding(*shape)
                self.fill(table, modules)
        for table in tables if self.is_pooled else []:
            self.fill(table, modules)

    def fill(self, table, modules):
        bound = math.sqrt(1 / table.num_embeddings)
        nn.init.uniform_(
            modules[table.name].weight,
            table.weight_init_min or -bound,
            table.weight_init_max or bound,
        )

    def forward(self, batch):
        results = []
        for table, module in zip(self.tables, next(self.children()).values(), strict=True):
            for bags in (batch[name] for name in table.feature_names):
                pooling = bags.offsets(), bags.weights() if self.is_weighted else None
                results.append(module(bags.values(), *pooling if self.is_pooled else ()))
        return (
            torch.cat(results, 1)
            if self.is_pooled
            else torch.cat([each.flatten() for each in results])
        )


def pair(kind="pooled"):
    tables = {
        "pooled": configs(pooling=hgt.PoolingType.MEAN),
        "weighted": configs(),
        "plain": configs(hgt.EmbeddingConfig),
    }[kind]
    torch.manual_seed(0)
    if kind == "plain":
        ours = hgt.EmbeddingCollection(tables)
    else:
        ours = hgt.EmbeddingBagCollection(tables, is_weighted=kind == "weighted")
    torch.manual_seed(0)
    return ours, Loop(tables, kind == "weighted")


def batch_of(seed, size=5, keys=tuple(ROWS)):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (len(keys), size), generator=random, dtype=torch.int32)
    ids = [
        torch.randint(ROWS[key], (int(own.sum()),), generator=random)
        for key, own in zip(keys, lengths, strict=True)
    ]
    values = torch.cat(ids)
    weights = torch.rand(len(values), generator=random)
    return KeyedJaggedTensor.from_lengths_sync(list(keys), values, lengths.flatten(), weights)


def flat(result):
    if isinstance(result, dict):
        return torch.cat([bags.values().flatten() for bags in result.values()])
    return result if isinstance(result, torch.Tensor) else result.values()


def loss(model, seed):
    keys = list(ROWS)[seed % 4 :] + list(ROWS)[: seed % 4]
    return flat(model(batch_of(seed, keys=keys))).sin().sum()


def train_both(ours, theirs, steps, algorithm="Adagrad", call=lambda model: model):
    for model, home in [(ours, hgt.optim), (theirs, torch.optim)]:
        optimizer = getattr(home, algorithm)(model.parameters(), lr=0.1)
        forward = call(model) if model is ours else model
        for seed in range(3):
            steps(forward, model, optimizer, seed)
    assert_close(ours.state_dict(), theirs.state_dict())


def plain_step(forward, model, optimizer, seed):
    optimizer.zero_grad()
    loss(forward, seed).backward()
    optimizer.step()


def accumulated_and_clipped(forward, model, optimizer, seed):
    model.zero_grad()
    for part in range(2):
        loss(forward, seed + 10 * part).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


def accumulated(forward, model, optimizer, seed):
    optimizer.zero_grad(set_to_none=seed == 1)
    (loss(forward, seed) + loss(forward, 7)).backward()
    optimizer.step()


def beside_a_lookup_of_one_table(forward, model, optimizer, seed):
    optimizer.zero_grad()
    alone = nn.functional.embedding(torch.tensor([1, 1, 3]), next(model.parameters()))
    (loss(forward, seed) + alone.square().sum()).backward()
    optimizer.step()


def scaled_under_autocast(forward, model, optimizer, seed):
    scaler = torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    with torch.autocast("cpu"):
        value = loss(forward, seed)
    scaler.scale(value).backward()
    scaler.step(optimizer)


def with_one_gradient_dropped(forward, model, optimizer, seed):
    model.zero_grad()
    loss(forward, seed).backward()
    list(model.parameters())[seed].grad = None
    optimizer.step()


def never_cleared(forward, model, optimizer, seed):
    loss(forward, seed).backward()
    optimizer.step()


KINDS = ["pooled", "weighted", "plain"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_torchrecs_first_values_keys_and_results(kind):
    (ours, theirs), batch = pair(kind), batch_of(1)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    result = ours(batch)
    assert list(result.keys()) == NAMES
    assert_close(flat(result), theirs(batch))
    if kind == "plain":
        assert result["item"].values().shape == (len(batch["item"].values()), 6)
        assert torch.equal(result["user@biases"].lengths(), batch["user"].lengths())
    else:
        assert result.length_per_key() == [4, 6, 6, 1]
        assert torch.equal(result["history"], result.values()[:, 10:16])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "steps",
    [
        plain_step,
        accumulated,
        accumulated_and_clipped,
        beside_a_lookup_of_one_table,
        scaled_under_autocast,
        with_one_gradient_dropped,
        never_cleared,
    ],
)
def test_training_gives_torchs_numbers(kind, steps):
    train_both(*pair(kind), steps)


@pytest.mark.parametrize("kind", ["pooled", "plain"])
def test_compiled_training_gives_torchs_numbers(kind):
    def compiled(model):
        torch.compiler.reset()
        return torch.compile(lambda batch: flat(model(batch)), fullgraph=True, backend="aot_eager")

    train_both(*pair(kind), plain_step, "SGD", compiled)


@pytest.mark.parametrize("looks_first", [False, True])
def test_a_step_is_one_native_call(monkeypatch, looks_first):
    ours, theirs = pair()
    monkeypatch.setattr(hgt._joint.Share, "plain", None)

    def step(forward, model, optimizer, seed):
        model.zero_grad()
        loss(forward, seed).backward()
        assert not looks_first or all(weight.grad is not None for weight in model.parameters())
        optimizer.step()

    train_both(ours, theirs, step)


def test_tables_may_be_frozen_or_have_optimisers_of_their_own():
    ours, theirs = pair()
    for model, home in [(ours, hgt.optim), (theirs, torch.optim)]:
        users, items, biases = model.parameters()
        biases.requires_grad_(False)
        optimizers = home.SGD([users], lr=0.5), home.Adagrad([{"params": [items], "lr": 0.3}])
        loss(model, 1).backward()
        assert biases.grad is None
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_hooks_and_named_gradients_act_as_torchs():
    ours, theirs = pair()
    found = []
    for model in ours, theirs:
        users, items, biases = model.parameters()
        (asked,) = torch.autograd.grad(loss(model, 1), [items])
        loss(model, 2).backward(inputs=[biases])
        assert users.grad is None and items.grad is None
        seen = []
        users.register_hook(lambda gradient: gradient * 2)
        items.register_post_accumulate_grad_hook(
            lambda weight, seen=seen: seen.append(weight.grad.to_dense())
        )
        loss(model, 3).backward()
        found.append([asked.to_dense(), *seen, users.grad.to_dense(), biases.grad.to_dense()])
    assert_close(*found)


def double_the_result(table):
    table.register_forward_hook(lambda module, inputs, result: result * 2)


def halve_the_ids(table):
    table.register_forward_pre_hook(lambda module, inputs: (inputs[0] // 2, *inputs[1:]))


def negate_the_gradient(table):
    table.register_full_backward_pre_hook(lambda module, gradients: (-gradients[0],))


def set_a_padding_row(table):
    table.padding_idx = 3


def wrap_forward(table):
    forward = table.forward
    table.forward = lambda *inputs: forward(*inputs).tanh()


def subclass(table):
    class Scaled(type(table)):
        def forward(self, *inputs):
            return super().forward(*inputs) * 3

    table.__class__ = Scaled


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("kind", ["pooled", "weighted", "plain"])
@pytest.mark.parametrize(
    "alter",
    [
        double_the_result,
        halve_the_ids,
        negate_the_gradient,
        set_a_padding_row,
        wrap_forward,
        subclass,
    ],
)
def test_what_is_done_to_a_tables_module_takes_effect(kind, alter):
    ours, theirs = pair(kind)
    for model in ours, theirs:
        loss(model, 0)
        alter(next(model.children())["users"])
    train_both(ours, theirs, plain_step, "SGD")


def test_a_table_pools_as_its_module_says():
    ours, theirs = pair()
    for model in ours, theirs:
        model.embedding_bags["goods"].mode = "max"
    train_both(ours, theirs, plain_step)


def test_a_batch_and_a_gradient_may_be_overwritten_before_the_step():
    ours, theirs = pair("weighted")
    for model, home in [(ours, hgt.optim), (theirs, torch.optim)]:
        optimizer, batch, gradient = home.SGD(model.parameters(), 1), batch_of(1), torch.ones(5, 17)
        flat(model(batch)).backward(gradient)
        for tensor in batch.values(), batch.weights(), batch.offsets(), gradient:
            tensor.zero_()
        optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_weights_that_need_a_gradient_get_one():
    found = []
    for model in pair("weighted"):
        batch = batch_of(1)
        batch.weights().requires_grad_()
        flat(model(batch)).sin().sum().backward()
        found.append(
            [batch.weights().grad, *(weight.grad.to_dense() for weight in model.parameters())]
        )
    assert_close(*found)


@pytest.mark.parametrize("kind", ["pooled", "plain"])
@pytest.mark.parametrize("bad", [40, -1])
def test_a_bad_id_names_its_feature(kind, bad):
    batch = batch_of(1)
    batch["item"].values()[0] = bad
    with pytest.raises(IndexError, match=f'id {bad} .* feature "item"'):
        pair(kind)[0](batch)


def test_what_makes_no_sense_is_refused():
    with pytest.raises(ValueError, match='lacks the feature "history"'):
        pair()[0](batch_of(1, keys=["user", "item"]))
    with pytest.raises(ValueError, match="Duplicate table name users"):
        hgt.EmbeddingBagCollection(configs()[:1] * 2)
    with pytest.raises(ValueError, match="cannot be named 'items'"):
        hgt.EmbeddingBagCollection([hgt.EmbeddingBagConfig(2, 2, "items")])
    with pytest.raises(ValueError, match="SUM"):
        hgt.EmbeddingBagCollection(configs(pooling=hgt.PoolingType.MEAN), is_weighted=True)
    with pytest.raises(ValueError, match="3 bags"):
        KeyedJaggedTensor(["a", "b"], torch.arange(3), lengths=torch.ones(3))
    with pytest.raises(hg._errors.OffsetError):
        pair()[0](
            KeyedJaggedTensor(
                list(ROWS),
                torch.zeros(9, dtype=torch.int64),
                lengths=torch.ones(4, dtype=torch.int64),
            )
        )


def test_tables_of_any_type_give_float32_and_any_batch_with_the_methods_will_do():
    ours = hgt.EmbeddingBagCollection(configs(data_type=hgt.DataType.FP16))
    theirs, batch = Loop(ours.embedding_bag_configs()), batch_of(2)
    theirs.load_state_dict(ours.state_dict())
    methods = ["keys", "values", "offsets", "inverse_indices_or_none", "variable_stride_per_key"]
    assert ours.embedding_bags["goods"].table.dtype == torch.float16
    assert_close(
        ours(SimpleNamespace(**{name: getattr(batch, name) for name in methods})).values(),
        theirs(batch),
    )
    assert ours(batch_of(1, size=0)).values().shape == (0, 17)


def test_keys_with_different_numbers_of_bags_are_expanded_by_their_inverse_indices():
    ours, theirs = pair()
    keys, inverse = ["item", "user", "history"], torch.tensor([[1, 0, 1], [0, 0, 0], [2, 1, 0]])
    ids, lengths = torch.tensor([5, 6, 7, 8, 1, 2, 3]), torch.tensor([2, 1, 1, 0, 2, 1])
    strides = [[2], [1], [3]]
    short = KeyedJaggedTensor(
        keys, ids, None, lengths, stride_per_key_per_rank=strides, inverse_indices=(keys, inverse)
    )
    bags = {key: short[key].to_dense() for key in keys}
    whole = {
        key: JaggedTensor.from_dense([bags[key][at] for at in own])
        for key, own in zip(keys, inverse, strict=True)
    }
    assert_close(ours(short).values(), theirs(KeyedJaggedTensor.from_jt_dict(whole)))


def test_a_collection_follows_its_weights_through_copies_pickles_and_meta():
    (ours, theirs), batch = pair(), batch_of(1)
    expected, stored = ours(batch).values(), io.BytesIO()
    torch.save(ours, stored)
    twin, loaded = (
        copy.deepcopy(ours),
        torch.load(io.BytesIO(stored.getvalue()), weights_only=False),
    )
    ours.embedding_bags["users"].weight.data = torch.zeros(9, 4)
    assert not ours(batch)["user@users"].any()
    assert_close([twin(batch).values(), loaded(batch).values()], [expected] * 2)

    late = hgt.EmbeddingBagCollection(configs(pooling=hgt.PoolingType.MEAN), device="meta")
    assert late.device.type == "meta"
    late.to_empty(device="cpu").reset_parameters()
    assert (late.embedding_bags["biases"].weight.data >= 1).all()
    late.load_state_dict(theirs.state_dict())
    assert_close(late(batch).values(), expected)


def test_a_collection_follows_a_wrapped_tensor_that_moves():
    def step_then_move(forward, model, optimizer, seed):
        plain_step(forward, model, optimizer, seed)
        rows.share_memory_()

    ours, theirs = pair()
    rows = theirs.embedding_bags["users"].weight.detach().clone()
    ours.embedding_bags["users"].weight.data = rows
    train_both(ours, theirs, step_then_move)
    assert_close(rows, theirs.embedding_bags["users"].weight.detach())


def test_the_native_calls_take_a_gpus_arrays_and_share_one_cache(cuda):
    ours, theirs = pair()
    assert ours.cache(1000, device="cuda:0") == {"users": 9, "goods": 31, "biases": 9}
    batch = batch_of(1)
    joint = ours._joint_tables(ours._weights(), tuple(batch.keys()))
    ids, offsets = (cuda.array(tensor.numpy()) for tensor in (batch.values(), batch.offsets()))
    launches = cuda.count("cuLaunchKernel")
    rows = joint.native.gather_pooled(ids, (offsets, None, None, True, None))
    assert cuda.count("cuLaunchKernel") == launches + 1
    assert_close(torch.from_numpy(cuda.read(rows)), theirs(batch))
    assert ours.embedding_bags["users"].table.stats()["cache_hits"] == len(batch["user"].values())


def test_closing_a_collections_tables_gives_up_their_pins(cuda):
    gc.collect()
    (ours, _), batch, before = pair(), batch_of(1), cuda.count("registered_bytes")
    ours.cache(1000, device="cuda:0")
    ours(batch)
    assert cuda.count("registered_bytes") > before
    for module in ours.embedding_bags.values():
        module.table.close()
    assert cuda.count("registered_bytes") == before
    with pytest.raises(ValueError, match="closed"):
        ours(batch)


def test_batches_are_cut_joined_and_padded_as_torchrecs_are():
    ids, lengths = torch.arange(1, 7), torch.tensor([2, 0, 1, 1, 0, 2])
    batch = KeyedJaggedTensor(["a", "b", "c"], ids, ids / 2, lengths)
    assert (batch.stride(), batch.offset_per_key()) == (2, [0, 2, 4, 6])
    assert batch["c"].to_padded_dense(3, -1).tolist() == [[-1, -1, -1], [5, 6, -1]]
    assert batch["a"].to_padded_dense(1).tolist() == [[1], [0]]
    turned = batch.permute([2, 0]).to("cpu")
    assert (turned.keys(), turned.values().tolist(), turned.weights()[0]) == (
        ["c", "a"],
        [5, 6, 1, 2],
        2.5,
    )
    again = KeyedJaggedTensor.concat(batch.split([1, 0, 2])[::2])
    assert torch.equal(again.offsets(), batch.offsets()) and torch.equal(again.values(), ids)
    kept = JaggedTensor.from_dense_lengths(ids.view(2, 3), torch.tensor([1, 2]))
    assert [bag.tolist() for bag in kept.to_dense()] == [[1], [4, 5]]
    rows = KeyedTensor(["x", "y"], [1, 2], ids.view(2, 3))
    assert KeyedTensor.regroup([rows], [["y", "x"]])[0].tolist() == [[2, 3, 1], [5, 6, 4]]
