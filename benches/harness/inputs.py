"""Made-up rows, ids and graphs."""

import itertools
import math
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]
Rows: TypeAlias = NDArray[Any]

MIB, GIB = 1 << 20, 1 << 30


def fill(table: torch.Tensor) -> torch.Tensor:
    """Random rows whose period is a prime, so that a wrong row is next to never equal."""
    shape, seed = (min(len(table), 10_007), *table.shape[1:]), torch.Generator().manual_seed(0)
    period = torch.randn(shape, generator=seed) * (1 if table.is_floating_point() else 30)
    period = period.to(table.dtype)
    whole = len(table) - len(table) % len(period)
    table[:whole].view(-1, *shape).copy_(period)
    table[whole:] = period[: len(table) - whole]
    return table


def power_law(random: np.random.Generator, nodes: int, count: int) -> Ids:
    """A node's share falls as its rank to the -2/3, so degrees go as d^-2.5. Ranks are scattered."""
    ranks = (nodes * random.random(count) ** 3).astype(np.int64)
    steps = itertools.count(int(0.618 * min(nodes, 1 << 28)))
    return ranks * next(step for step in steps if math.gcd(step, nodes) == 1) % nodes


def power_law_edges(nodes: int, edges: int) -> tuple[Ids, Ids]:
    random = np.random.default_rng(1)
    return power_law(random, nodes, edges), power_law(random, nodes, edges)
