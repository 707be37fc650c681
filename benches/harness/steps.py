"""What the cases that train have in common."""

import logging
import warnings
from typing import Any

import torch

from .case import Function

RATE = 0.01


def stepper(forward: Function, gradient: torch.Tensor, optimizer: Any = None) -> Function:
    """A whole step: the forward pass, the backward pass from `gradient`, and the update."""

    def step(ids: torch.Tensor) -> None:
        forward(ids).to(gradient.device).backward(gradient)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


class EmptyFunction(torch.nn.Module):
    """A ceiling: autograd's own time for a Python `Function` of that many parameters.

    It reads no rows and gives no gradient. torch's lookups are written in C++, and are spared it.
    """

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, like: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(like)

        @staticmethod
        def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:
            return (None,) * len(ctx.needs_input_grad)

    def __init__(self, parameters: int, *result_shape: int) -> None:
        super().__init__()
        weights = [torch.zeros(1, requires_grad=True) for _ in range(parameters)]
        self.arguments = torch.empty(result_shape), *weights
        # Without the wrapper that `apply` has for functorch, as the library calls it.
        self.record: Any = super(torch.autograd.Function, self.Node).apply

    def forward(self, _: Any) -> Any:
        return self.record(*self.arguments)


def fbgemm_module(shapes: list[tuple[int, int]], weights: torch.Tensor | None = None) -> Any:
    """FBGEMM's tables, which apply row-wise Adagrad within their backward pass.

    `weights` is memory for it to use in place of its own.
    """
    # On import it warns many times that it does not know this torch.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import fbgemm_gpu.split_table_batched_embeddings_ops_training as tbe

            module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
                [(*shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for shape in shapes],
                optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
                learning_rate=RATE,
                device="cpu",
            )
    finally:
        logging.disable(logging.NOTSET)
    if weights is not None:
        module.weights_host.data = weights.view(-1)
    return module
