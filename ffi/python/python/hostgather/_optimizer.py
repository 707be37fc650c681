"""Training a table in place, with no framework."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from . import _native
from ._arrays import count
from ._source import Source
from ._tensor import UnifiedTensor
from ._tracing import outside_graph

__all__ = ["Optimizer"]


def _setting(name: str, doc: str) -> Any:
    def change(self: "Optimizer", value: Any) -> None:
        self._native.settings = _plain(**{**self._native.settings, name: value})

    return property(lambda self: self._native.settings[name], change, doc=doc)


def _plain(lr: Any, eps: Any, betas: Any, weight_decay: Any, seed: Any) -> dict[str, Any]:
    """The settings as Python's own numbers, since a schedule may give them as tensors."""
    if len(betas) != 2:
        raise ValueError(f"betas must be two numbers, not {betas!r}")
    return {
        "lr": float(lr),
        "eps": None if eps is None else float(eps),
        "betas": tuple(map(float, betas)),
        "weight_decay": float(weight_decay),
        "seed": count(seed, "seed"),
    }


def _checked(table: Any, what: str) -> UnifiedTensor:
    if not isinstance(table, UnifiedTensor):
        raise TypeError(f"{what} must be a UnifiedTensor, not {type(table).__name__}")
    return table


class Optimizer:
    """Trains a writable table in place. A step touches only the rows that it names, and their state.

    The formulas are those of torch's sparse SGD, Adagrad and SparseAdam, and of FBGEMM's row-wise
    Adagrad. Tables of float16 and bfloat16 are updated in float32 and rounded stochastically, so
    that updates too small for their type are kept on average. The settings can be changed between
    steps, through the attributes of the same names.

    Args:
        table: A table of float64, float32, float16 or bfloat16.
        algorithm: "sgd", "adagrad", "rowwise-adagrad", "adam" or "adamw".
        lr: The learning rate.
        eps: Keeps a divisor from being zero. By default 1e-10 for "adagrad", and otherwise 1e-8.
        betas: How slowly Adam's two averages forget.
        weight_decay: Each row that a step names has this multiple of itself added to its gradient.
            With "adamw" it shrinks by `lr` times that instead.
        seed: Decides how 16-bit rows are rounded.
        state: Writable tables to keep the state in, named as the attribute `state` names them. By
            default it starts at zero, in memory. If `table` is a file, it is kept in files beside
            that, such as `emb.npy.adagrad.sum.npy`, and training goes on from those that exist.

    Raises:
        ValueError: The table is read-only, a setting is out of its range, or the state does not
            fit the table.
    """

    __module__ = "hostgather"

    lr: float = _setting("lr", "The learning rate.")
    eps: float | None = _setting("eps", "What is added to a divisor, or None for the default.")
    betas: tuple[float, float] = _setting("betas", "How slowly Adam's two averages forget.")
    weight_decay: float = _setting("weight_decay", "The multiple of a row added to its gradient.")
    seed: int = _setting("seed", "Decides how 16-bit rows are rounded.")

    def __init__(
        self,
        table: UnifiedTensor,
        algorithm: str,
        *,
        lr: float,
        eps: float | None = None,
        betas: Sequence[float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        seed: int = 0,
        state: Mapping[str, UnifiedTensor] | None = None,
    ) -> None:
        self._table, self._algorithm = _checked(table, "the table"), algorithm
        settings = _plain(lr, eps, betas, weight_decay, seed)
        names, source = _native.state_names(algorithm), table._source
        if state is None:
            self._native = _native.Optimizer.start(
                source, algorithm, settings, lambda made: Source(made, source.framework, "cpu")
            )
            tables = map(UnifiedTensor._over, self._native.state())
            self._state = dict(zip(names, tables, strict=True))
        elif set(state) != set(names):
            raise ValueError(f"{algorithm} keeps the state {names}, not {list(state)}")
        else:
            self._state = {name: _checked(state[name], f"state[{name!r}]") for name in names}
            self._native = self._over_own_state(settings)

    def _over_own_state(self, settings: dict[str, Any]) -> _native.Optimizer:
        state = [table._source for table in self._state.values()]
        return _native.Optimizer(self._table._source, self._algorithm, settings, state)

    @property
    def table(self) -> UnifiedTensor:
        """The table that is trained."""
        return self._table

    @property
    def algorithm(self) -> str:
        """The name of the algorithm."""
        return self._algorithm

    @property
    def state(self) -> Mapping[str, UnifiedTensor]:
        """The state's tables: "sum" for either Adagrad, and "exp_avg" and "exp_avg_sq" for Adam.

        They are float32, or float64 if the table is. Each has the table's shape, except that
        row-wise Adagrad's has one number for each row.
        """
        return MappingProxyType(self._state)

    @property
    def steps(self) -> int:
        """How many steps have been taken. Set it to resume: Adam and the rounding depend on it."""
        return self._native.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._native.steps = count(steps, "steps")

    def step(
        self,
        ids: Any,
        grads: Any,
        *,
        offsets: Any = None,
        mode: str | None = None,
        weights: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        bounds: str = "raise",
        route: str | None = None,
        stream: Any = None,
        check: bool = False,
    ) -> None:
        """Updates the rows that `ids` name, once each: a repeated id's gradients are summed first.

        If `grads` is on a GPU, that GPU updates the table in place, on the current stream. The
        host waits only if the table wraps an array or has a view. Gathers see a step whole or not
        at all. On the CPU the result does not depend on the number of threads; a GPU sums repeats
        in no fixed order.

        Args:
            ids: Integers of any width and shape.
            grads: Floats of 16 bits or more: the gradient of `gather(ids)`. If `offsets`, `mode` or
                `weights` is given, the gradient of `gather_pooled` with the same arguments.
            offsets: As for `gather_pooled`, as are the next three.
            mode: With "max", each element goes to the first row of its bag that holds the largest
                value now.
            weights: They get no gradient of their own.
            include_last_offset: Whether `offsets` ends with the end of the last bag.
            padding_idx: A row that never changes.
            bounds: As for `index_add_`, as are the rest. With "zero" a bad id is skipped.
            route: Demands "cpu" or "direct".
            stream: A stream or its handle, in place of the framework's current one.
            check: Wait for the kernels, so that this call raises a bad device id.

        Raises:
            IndexError: An id is out of range, and no row has changed. One on a device is raised
                later, as for `gather`, and by then `steps` has counted the step. With `check=True`
                it is raised at once, and the step is not counted.
        """
        pooling = offsets, mode, weights, include_last_offset, padding_idx
        options = None, None, bounds, route, None, stream, check
        outside_graph(self._step, ids, grads, pooling, options)

    def _step(self, *arguments: Any) -> None:
        self._native.step(*arguments)
        self._table._source.tell_autograd()

    def flush(self) -> None:
        """Waits for queued steps and, if the table is a file, until it and its state are on disk."""
        self._native.flush()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._table, self._algorithm, self._native.settings, self._state, self.steps

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        self._table, self._algorithm, settings, self._state, steps = saved
        self._native = self._over_own_state(settings)
        self._native.steps = steps

    def __repr__(self) -> str:
        return f"Optimizer({self._table!r}, {self._algorithm!r}, lr={self.lr})"
