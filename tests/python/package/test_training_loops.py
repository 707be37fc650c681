"""What training loops do between steps, run on our modules and on torch's, with the same result."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import hostgather as hg
import hostgather.torch as hgt

ROWS = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([0, 1, 1, 2, 3, 4, 5])
MASK = torch.tensor([1, 0, 1, 0, 1, 1])[:, None]


def as_in_torch(program):
    """Makes a test of `program(module, optim)`, which must return the same for both libraries."""

    @functools.wraps(program)
    def test():
        ours, torchs = (
            program(kind.from_pretrained(ROWS.clone(), freeze=False), optim)
            for kind, optim in [(hgt.Embedding, hgt.optim), (nn.Embedding, torch.optim)]
        )
        assert_close(ours, torchs)

    del test.__wrapped__
    return test


def backward(module, ids=IDS):
    module(ids).square().sum().backward()


def train(module, optimizer, ids=IDS):
    optimizer.zero_grad()
    backward(module, ids)
    optimizer.step()
    return module.weight.detach().clone()


@as_in_torch
def test_a_schedule_may_end_a_rounding_error_below_zero(module, optim):
    rates = []
    for steps in range(2, 12):
        optimizer = optim.SGD(module.parameters(), lr=0.01)
        schedule = lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=steps)
        for _ in range(steps + 1):
            rows = train(module, optimizer)
            schedule.step()
        rates += schedule.get_last_lr()
    assert min(rates) < 0
    return rows


def test_settings_that_a_table_cannot_follow_name_a_remedy():
    module = hgt.Embedding(6, 3)
    optimizer = hgt.optim.SGD(module.parameters())
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    with pytest.raises(ValueError, match="cycle_momentum=False"):
        train(module, optimizer)
    optimizer = hgt.optim.AdamW(module.parameters())
    optimizer.param_groups[0]["decoupled_weight_decay"] = False
    with pytest.raises(ValueError, match="otherwise Adam"):
        train(module, optimizer)


@as_in_torch
def test_hooks_may_mask_or_remake_a_gradient(module, optim):
    optimizer, results = optim.SGD(module.parameters(), lr=0.1), []
    for hook in (lambda g: g * MASK, lambda g: (MASK > 0) * g, torch.neg, torch.nan_to_num):
        with module.weight.register_hook(hook):
            results.append(train(module, optimizer))
            backward(module)
        backward(module)
        nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
    return results, module.weight.detach()


@as_in_torch
def test_a_gradient_takes_masks_of_rows_columns_and_elements(module, optim):
    backward(module)
    module.weight.grad *= MASK
    module.weight.grad.data.mul_(torch.tensor([2.0, 0, 1]))
    module.weight.grad = module.weight.grad * ROWS
    optim.SGD(module.parameters(), lr=0.1).step()
    return module.weight.detach()


@as_in_torch
def test_assigning_a_gradients_data_leaves_earlier_aliases(module, optim):
    backward(module)
    kept = module.weight.grad.data
    module.weight.grad.data = kept * 3
    return kept.to_dense(), module.weight.grad.to_dense()


@as_in_torch
def test_a_gradient_that_was_read_in_inference_mode_accumulates(module, optim):
    backward(module)
    with torch.inference_mode():
        assert module.weight.grad is not None
    backward(module)
    return module.weight.grad.to_dense()


@as_in_torch
def test_the_padding_row_counts_from_the_end_of_a_table_that_was_extended(module, optim):
    module.weight.data = torch.cat([module.weight.data, ROWS])
    optimizer, results = optim.SGD(module.parameters(), lr=0.1), []
    for module.padding_idx in (-1, 8):
        results.append(train(module, optimizer, torch.arange(12)))
    return results


@as_in_torch
def test_loading_by_assignment_leaves_the_old_rows_and_takes_the_new_type(module, optim):
    kept, given = module.state_dict(), ROWS.double() / 3
    module.load_state_dict({"weight": given}, assign=True)
    return kept, given, train(module, optim.SGD(module.parameters(), lr=0.1))


def test_loading_by_assignment_leaves_a_table_in_its_file(tmp_path):
    table = hg.zeros((6, 3), "float32", path=tmp_path / "rows.npy")
    module = hgt.Embedding.from_pretrained(table, freeze=False)
    module.load_state_dict({"weight": ROWS}, assign=True)
    assert module.table is table and torch.equal(table[IDS], ROWS[IDS])


def test_two_weights_of_a_collection_over_one_table_both_train_it():
    tables = hgt.EmbeddingBagCollection([hgt.EmbeddingBagConfig(6, 3, name) for name in "ab"])
    first, second = tables.parameters()
    first.data = ROWS.clone()
    second.data = first.data
    ids, lengths = torch.tensor([0, 1, 1, 2]), torch.tensor([2, 2])
    batch = hgt.KeyedJaggedTensor.from_lengths_sync(["a", "b"], ids, lengths)
    tables(batch).values().sum().backward()
    hgt.optim.SGD(tables.parameters(), lr=1).step()
    assert_close(second.detach().clone(), ROWS - ids.bincount(minlength=6)[:, None])


@as_in_torch
def test_a_gradient_is_dropped_by_del_and_under_its_older_name(module, optim):
    optimizer = optim.SGD(module.parameters(), lr=0.1)
    backward(module)
    seen, module.weight._grad = module.weight._grad.to_dense(), None
    optimizer.step()
    backward(module)
    del module.weight.grad
    optimizer.step()
    return seen, module.weight.detach()


@as_in_torch
def test_a_wrappers_own_state_survives_a_checkpoint(module, optim):
    optimizer = optim.Adam(module.parameters(), lr=0.1)
    slow = train(module, optimizer)
    optimizer.state[module.weight]["slow"] = slow
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return train(module, optimizer), optimizer.state[module.weight]["slow"]


def test_a_collection_lets_go_of_a_replaced_table_whatever_the_order_of_keys():
    tables = hgt.EmbeddingBagCollection([hgt.EmbeddingBagConfig(6, 3, name) for name in "ab"])
    module, ones = tables.embedding_bags["a"], torch.ones(2, dtype=torch.int64)
    tables(hgt.KeyedJaggedTensor.from_lengths_sync(["a", "b"], ones, ones))
    old, module.weight.data = weakref.ref(module.table), ROWS.clone()
    tables(hgt.KeyedJaggedTensor.from_lengths_sync(["b", "a"], ones, ones))
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("write", ["rows", "column", "add", "native", "module", "collection"])
def test_a_backward_pass_refuses_a_view_whose_rows_have_changed(write, is_wrapped):
    tables = hgt.EmbeddingBagCollection([hgt.EmbeddingBagConfig(6, 3, "a")])
    module, optimizer = tables.embedding_bags["a"], hgt.optim.SGD(tables.parameters())
    views, wrapped = [lambda: module.weight.detach(), lambda: module.weight[:3]], ROWS.clone()
    if is_wrapped:
        module.weight.data = wrapped
        views.insert(0, lambda: wrapped)
    table, user = module.table, torch.ones(3, requires_grad=True)
    batch = hgt.KeyedJaggedTensor.from_lengths_sync(["a"], IDS, torch.tensor([len(IDS)]))
    writes = {
        "rows": lambda: table.__setitem__(IDS, 1),
        "column": lambda: table.__setitem__((slice(None), 0), 1),
        "add": lambda: table.index_add_(IDS, ROWS[IDS]),
        "native": lambda: hg.Optimizer(table, "sgd", lr=1).step(IDS, ROWS[IDS]),
        "module": lambda: step_after(module(IDS, torch.tensor([0, len(IDS)]))),
        "collection": lambda: step_after(tables(batch).values()),
    }

    def step_after(result):
        result.sum().backward()
        optimizer.step()

    for view in views:
        optimizer.zero_grad()
        loss = (view() @ user).sum()
        writes[write]()
        with pytest.raises(RuntimeError, match="modified (by an )?inplace"):
            loss.backward()


def test_a_write_under_a_live_view_does_not_read_the_cache_again(monkeypatch):
    table = hg.UnifiedTensor(ROWS, "cuda:0", copy=True)
    view, refreshed = table[:2], []
    table.cache(1 << 20)
    monkeypatch.setattr(hg._native, "refresh", refreshed.append)
    table[IDS] = 1
    table._source.lasting_table()
    assert not refreshed and view.eq(1).all()
    view += 1
    table._source.lasting_table()
    assert len(refreshed) == 1


def test_a_write_through_one_wrapper_does_not_read_anothers_cache_again(monkeypatch):
    rows, refreshed = ROWS.clone(), []
    writer, reader = hg.UnifiedTensor(rows), hg.UnifiedTensor(rows[1:], "cuda:0")
    reader.cache(1 << 20)
    monkeypatch.setattr(hg._native, "refresh", refreshed.append)
    writer[IDS] = 1
    reader._source.lasting_table()
    assert not refreshed
    rows += 1
    writer[IDS[:1]] = 1
    reader._source.lasting_table()
    assert len(refreshed) == 1


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_collection_refuses_a_table_of_another_width(has_hook):
    configs = [hgt.EmbeddingBagConfig(6, 2, "a"), hgt.EmbeddingBagConfig(6, 3, "b")]
    tables = hgt.EmbeddingBagCollection(configs)
    a, b = tables.embedding_bags.values()
    a.weight.data, b.weight.data = ROWS.clone(), ROWS[:, :2].clone()
    if has_hook:
        a.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="'a' now has 3 columns"):
        tables(hgt.KeyedJaggedTensor.from_lengths_sync(["a", "b"], IDS, torch.tensor([3, 4])))


@as_in_torch
def test_a_pickle_keeps_a_weights_attributes(module, optim):
    module.weight.rate_factor = 0.5
    return pickle.loads(pickle.dumps(module)).weight.rate_factor


@as_in_torch
def test_views_that_are_kept_across_steps_show_them(module, optim):
    optimizer = optim.SGD(module.parameters(), lr=0.1)
    whole, looked_up = module.weight.detach(), module.weight[:2]
    train(module, optimizer)
    return whole * 2, looked_up.detach() * 2, looked_up.data * 2
