"""Optimisers for whole models that have tables, with the arguments of `torch.optim`'s.

A step changes only the rows that were looked up since `zero_grad`, each in one pass. The state is in
host tables beside the weights. Other parameters go to torch's optimiser of the same name, and
`state_dict`s pass to and from it.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ._base_optimizer import BaseOptimizer, Group, others_of

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad", "SparseAdam"]

# Enough for a learning rate near 1 that is kept in a float32 tensor.
_ROUNDING = 1e-6


def _rate(group: Group) -> float:
    """A schedule that ends at zero, such as `LinearLR`'s, may miss it by a rounding error."""
    rate = float(group["lr"])
    return 0.0 if -_ROUNDING < rate < 0 else rate


class SGD(BaseOptimizer):
    """`torch.optim.SGD`. `weight_decay` reaches only the rows that were looked up.

    Raises:
        ValueError: A table's group has `momentum`, `dampening`, `nesterov` or `differentiable`.
    """

    _rule, _torchs = "sgd", torch.optim.SGD

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        options |= {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, lr=lr, weight_decay=weight_decay, **options)

    def _settings(self, group: Group, steps: int) -> dict[str, Any]:
        return {"lr": _rate(group), "weight_decay": float(group["weight_decay"])}

    def _step_dense(self, groups: list[Group], state: Any) -> None:
        super()._step_dense(groups, state)
        # Since tables have state, torch.distributed.checkpoint wants an entry for each parameter.
        for parameter in (each for group in groups for each in group["params"]):
            if parameter.grad is not None:
                state.setdefault(parameter, {})


class Adagrad(BaseOptimizer):
    """`torch.optim.Adagrad`, with a float32 sum for each element of a table."""

    _rule, _torchs = "adagrad", torch.optim.Adagrad
    _counts_in_a_tensor = _starts_at_once = True

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        options |= {"initial_accumulator_value": initial_accumulator_value, "foreach": foreach}
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps, **options
        )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if others := others_of(group):
            first = group["initial_accumulator_value"]
            torchs = self._torchs([group | {"params": others}], initial_accumulator_value=first)
            self.state.update(torchs.state)

    def _settings(self, group: Group, steps: int) -> dict[str, Any]:
        return {
            "lr": _rate(group) / (1 + steps * group["lr_decay"]),
            "eps": float(group["eps"]),
            "weight_decay": float(group["weight_decay"]),
        }


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum for each row of a table, of its gradient's mean square, as in FBGEMM.

    Other parameters get plain Adagrad.
    """

    _rule = "rowwise-adagrad"

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, **options
        )


class SparseAdam(BaseOptimizer):
    """`torch.optim.SparseAdam`, which takes only sparse gradients. `Adam` takes a whole model."""

    _rule, _torchs = "adam", torch.optim.SparseAdam
    _starts_at_once = True

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def _settings(self, group: Group, steps: int) -> dict[str, Any]:
        betas = float(group["betas"][0]), float(group["betas"][1])
        return {"lr": _rate(group), "betas": betas, "eps": float(group["eps"])}

    def _step_dense(self, groups: list[Group], state: Any) -> None:
        # torch would advise its own Adam, which refuses tables.
        gradients = (each.grad for group in groups for each in group["params"])
        if any(gradient is not None and not gradient.is_sparse for gradient in gradients):
            raise RuntimeError(
                "SparseAdam takes no dense gradient; use hostgather.torch.optim.Adam"
            )
        super()._step_dense(groups, state)


class Adam(BaseOptimizer):
    """`torch.optim.Adam`, lazy on tables: a row and its moments change only when it is looked up.

    Raises:
        ValueError: A table's group has `amsgrad`, `capturable` or `differentiable`.
    """

    _rule = "adam"
    _torchs: Any = torch.optim.Adam
    _counts_in_a_tensor = True

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        options |= {"weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, lr=lr, betas=betas, eps=eps, **options)

    def _settings(self, group: Group, steps: int) -> dict[str, Any]:
        betas = float(group["betas"][0]), float(group["betas"][1])
        # The native rule is SparseAdam's, which adds eps before the correction for bias, not after.
        eps = float(group["eps"]) * math.sqrt(1 - betas[1] ** (steps + 1))
        decay = float(group["weight_decay"])
        is_adamw = self._rule == "adamw"
        if decay and bool(group.get("decoupled_weight_decay", is_adamw)) != is_adamw:
            raise ValueError(
                "for decoupled weight decay on a hostgather table, use AdamW, and otherwise Adam"
            )
        return {"lr": _rate(group), "betas": betas, "eps": eps, "weight_decay": decay}


class AdamW(Adam):
    """`torch.optim.AdamW`, lazy on tables: a row decays and moves only when it is looked up.

    Raises:
        ValueError: A table's group has `amsgrad`, `capturable` or `differentiable`.
    """

    _rule, _torchs = "adamw", torch.optim.AdamW

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As in torch, a checkpoint from `Adam` does not change how the decay works."""
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
