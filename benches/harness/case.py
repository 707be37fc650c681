"""What a case is made of.

A case is a function in a module of `cases`. Its docstring's first line is its title, and it runs once
for each combination of its settings:

    @case(ids=[512, 32_768], runs_on="any")
    def plain(bench: Bench, ids: int) -> Race:
        '''Gathering {ids:,} ids'''
        feats, tensor = bench.table(width=96)
        return Race(
            ours=lambda ids: feats[ids],
            peers={"`index_select`": lambda ids: tensor.index_select(0, ids)},
            inputs=bench.ids(len(feats), ids),
        )

Stack `@case` for combinations that are no grid. What is not a time is returned as text. A case, or a
whole module, is skipped if it imports a package that is not installed, or raises `SkipTest`.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

Function = Callable[[Any], Any]


def as_is(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Call:
    """Only `run` is timed. It takes what `prepare` makes of an input, and `read` takes its result."""

    run: Function
    prepare: Function = as_is
    read: Function = as_is


@dataclass(frozen=True)
class Race:
    """Our call and its peers, each a function of one input or a `Call`.

    First all get one input, and their answers must agree: arrays, numbers, or lists or dicts of them.
    Then each is timed, with a new input for every call. On a GPU, a plain function of ours gets its
    input there, and a peer's works on the host and has its result copied there.
    """

    ours: Function | Call
    peers: Mapping[str, Function | Call] = field(default_factory=dict)
    inputs: Callable[[], Any] = lambda: None
    # The right answer for an input. A race with no peer needs it.
    expected: Function | None = None
    # For calls that change rows in place, whose inputs are ids: the answer is those rows of this.
    writes: torch.Tensor | None = None
    # Relative and absolute.
    tolerance: float = 0
    # Limits of the machine, such as a plain copy. They are timed and not checked.
    ceilings: Mapping[str, Function | Call] = field(default_factory=dict)
    # What a call moves, for a rate.
    nbytes: int = 0
    # By default each call comes straight after some torch work, as it does in a training step.
    back_to_back: bool = False


Settings = dict[str, Any]
Where = Literal["cpu", "gpu", "any"]


@dataclass
class Case:
    make: Callable[..., Race | str]
    runs_on: Where
    variants: list[Settings] = field(default_factory=list)

    @property
    def group(self) -> str:
        return self.make.__module__.rpartition(".")[2]

    @property
    def name(self) -> str:
        return f"{self.group}.{self.make.__name__}"

    def title(self, settings: Settings) -> str:
        return str(self.make.__doc__).splitlines()[0].format_map(settings)


CASES: dict[object, Case] = {}
Maker = TypeVar("Maker", bound=Callable[..., Race | str])


def grid(axes: Mapping[str, Sequence[Any]]) -> list[Settings]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def case(*, runs_on: Where = "cpu", **axes: Sequence[Any]) -> Callable[[Maker], Maker]:
    """Registers a case. The last axis varies fastest, so put first those that need a new table."""

    def register(make: Maker) -> Maker:
        # Decorators are applied from the bottom up.
        CASES.setdefault(make, Case(make, runs_on)).variants[:0] = grid(axes)
        return make

    return register
