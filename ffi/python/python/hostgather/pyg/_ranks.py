"""Whether a `DistributedSampler` or the loader itself divides the seeds among ranks.

Lightning makes a copy of each loader with a `DistributedSampler` in it. For `predict`, it puts that
inside a `batch_sampler` of its own, which also records the batches' positions.
"""

from __future__ import annotations

import copy
import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler


class Share(NamedTuple):
    """The share of each epoch that the loader takes for itself."""

    rank: int
    world_size: int
    # Lightning's `batch_sampler`, if that was set aside and must be told each batch's positions.
    recorder: Any = None


def settle_samplers(
    options: dict[str, Any], seeds: torch.Tensor, share: Share, has_max_edges: bool
) -> Share:
    """Takes out of a loader's `options` the samplers that would undo its own sharing of the seeds.

    A program that gives `rank` and `world_size`, or gives each rank seeds of its own, would
    otherwise get only a share of its share.
    """
    outer = options.get("batch_sampler")
    batcher: Any = getattr(outer, "_batch_sampler", outer)
    sampler = options.get("sampler") if outer is None else getattr(batcher, "sampler", None)
    is_lightnings = batcher is not outer
    if isinstance(sampler, DistributedSampler):
        is_shared_out = share.world_size > 1 or _differ(seeds, sampler)
        if is_shared_out or has_max_edges:
            share = share if is_shared_out else Share(sampler.rank, sampler.num_replicas)
            sampler, is_lightnings = _unshared(sampler), True
            if outer is None:
                options["sampler"] = sampler
            else:
                options["batch_sampler"] = _with_sampler(outer, sampler)

    # If the user gave no sampler, the one that Lightning passes only says whether to shuffle.
    if is_lightnings and _takes_each_seed_once(sampler, seeds.shape[-1]):
        if outer is None:
            options |= {"sampler": None, "shuffle": type(sampler) is RandomSampler}
        elif type(batcher) is BatchSampler and (share.world_size > 1 or has_max_edges):
            options |= {"batch_sampler": None, "shuffle": type(sampler) is RandomSampler}
            options |= {"batch_size": batcher.batch_size, "drop_last": batcher.drop_last}
            share = share._replace(recorder=None if outer is batcher else outer)
    for name in ("sampler", "batch_sampler"):
        if options.get(name) is not None and (share.world_size > 1 or has_max_edges):
            other = "max_edges" if has_max_edges else "rank and world_size"
            raise ValueError(f"{name}= picks the seeds, so it does not combine with {other}")
    return share


def _unshared(sampler: DistributedSampler[Any]) -> Any:
    """The sampler that a `DistributedSampler` took the place of."""
    seeds: Any = sampler.dataset
    # Lightning keeps it inside its wrapper's data set.
    own = getattr(seeds, "_sampler", None)
    if own is None:
        return RandomSampler(seeds) if sampler.shuffle and len(seeds) else SequentialSampler(seeds)
    return own


def _with_sampler(batch_sampler: Any, sampler: Any) -> Any:
    changed = copy.copy(batch_sampler)
    changed.sampler = sampler
    if hasattr(changed, "_batch_sampler"):
        changed._batch_sampler = _with_sampler(changed._batch_sampler, sampler)
    return changed


def _takes_each_seed_once(sampler: Any, count: int) -> bool:
    is_plain = type(sampler) in (RandomSampler, SequentialSampler)
    return is_plain and not getattr(sampler, "replacement", False) and len(sampler) == count


def _differ(seeds: torch.Tensor, sampler: DistributedSampler[Any]) -> bool:
    """Whether any rank has other seeds. Every rank must call it."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    if sampler.num_replicas == 1 or sampler.num_replicas != dist.get_world_size():
        return False
    digests: list[Any] = [None] * sampler.num_replicas
    own = hashlib.sha256(seeds.to("cpu", torch.int64).contiguous().numpy().data).digest()
    dist.all_gather_object(digests, own)
    return len(set(digests)) > 1
