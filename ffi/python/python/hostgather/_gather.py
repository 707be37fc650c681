from ._arguments import plain_ids

__all__ = ["plain_ids"]
