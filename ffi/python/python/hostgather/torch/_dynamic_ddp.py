"""Tables that grow, in a model that several ranks train: sharding them, and refusing replicas."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..distributed._ranks import Call, Ranks
from ._dynamic_sharded import ShardedDynamicTable
from ._dynamic_table import Anchor, DynamicTable


def anchors_of(model: nn.Module) -> Iterator[tuple[str, Anchor]]:
    """Each growing table's parameter, under each of its names."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if isinstance(parameter, Anchor):
            yield name, parameter


def shard(model: nn.Module, ranks: Ranks) -> None:
    """Divides the trainable ones, with the first rank's rows and optimisers' state."""
    anchors = [
        (name.replace("_orig_mod.", ""), anchor)
        for name, anchor in anchors_of(model)
        if anchor.requires_grad and not anchor.table.is_sharded
    ]
    own = [
        (name, anchor.table.dim, anchor.table.options, [s.rule for s in anchor.table.states()])
        for name, anchor in anchors
    ]
    of_each = ranks.exchange(Call.SHARD, [own] * ranks.count)
    for rank, theirs in enumerate(of_each):
        if theirs != of_each[0]:
            raise ValueError(
                "every rank needs the same growing tables, with the same options and optimisers, "
                f"but rank 0 has {of_each[0]} and rank {rank} has {theirs}"
            )
    for _, anchor in anchors:
        if not (old := anchor.table).is_sharded:
            new = _divided(old, ranks)
            for each in (each for _, each in anchors if each.table is old):
                # A gradient from before names rows of the old table.
                each.table, each.grad = new, None


def _divided(old: DynamicTable, ranks: Ranks) -> ShardedDynamicTable:
    new = ShardedDynamicTable(old.dim, old.options, ranks)
    with ranks.announcing_failure(Call.SHARD):
        whole = old.save() if ranks.rank == 0 else None
    new.load(new.from_first_rank(whole))
    for state in old.states():
        with ranks.announcing_failure(Call.SHARD):
            whole = state.save() if ranks.rank == 0 else None
        state.move_to(new, new.from_first_rank(whole))
    return new


def _check_wrapped(parent: nn.Module, _: str, model: nn.Module | None) -> None:
    """A registration hook that keeps DDP from wrapping an unsharded, trainable growing table.

    DDP itself would not object, since it sees only the anchor, which has no rows.
    """
    if model is None or not isinstance(parent, nn.parallel.DistributedDataParallel):
        return
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    for name, anchor in anchors_of(model):
        if anchor.requires_grad and name not in ignored:
            raise RuntimeError(
                f"DistributedDataParallel cannot keep the ranks' copies of {name} in step, since its "
                "table grows; call hostgather.torch.shard(model) first, or freeze the table"
            )
        anchor.table.is_under_ddp = True


register_module_module_registration_hook(_check_wrapped)
