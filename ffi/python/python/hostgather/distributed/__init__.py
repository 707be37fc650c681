"""A table that is spread over the ranks of a `torch.distributed` group."""

from ._tensor import ShardedTensor

__all__ = ["ShardedTensor"]
