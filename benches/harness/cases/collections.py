"""Many tables in one call, through the modules. FBGEMM has the same rows in memory of its own."""

from typing import Any

import numpy as np
import torch

import hostgather.torch as hgt

from ..bench import Bench
from ..case import Call, Race, case
from ..steps import RATE, EmptyFunction, fbgemm_module, stepper

WIDTHS = {"64": [64], "16 to 256": [16, 64, 128, 32, 256]}
AUTOGRAD = "an empty `autograd.Function`"


def _models(device: str, tables: int, widths: str, most_rows: int) -> tuple[Any, Any]:
    rows = np.geomspace(4, most_rows, tables).astype(int).tolist()
    shapes = [(count, WIDTHS[widths][at % len(WIDTHS[widths])]) for at, count in enumerate(rows)]
    configs = [hgt.EmbeddingBagConfig(*shape, f"t{at}") for at, shape in enumerate(shapes)]
    return hgt.EmbeddingBagCollection(configs, device=device), fbgemm_module(shapes)


def _race(bench: Bench, tables: int, widths: str, batch: int, length: int, trains: bool) -> Race:
    bench.need_torch_on_device()
    most_rows = bench.size(2_000_000 if (tables, widths) == (26, "64") else 200_000)
    ours, fbgemm = bench.kept(_models, bench.device, tables, widths, most_rows)
    weights = [weight.detach()[:] for weight in ours.state_dict().values()]
    for weight, theirs, (sums,) in zip(
        weights, fbgemm.split_embedding_weights(), fbgemm.split_optimizer_states(), strict=True
    ):
        theirs.copy_(weight), sums.zero_()
    keys, batch = list(ours.embedding_bags), bench.size(batch, 4)
    offsets = torch.arange(tables * batch + 1) * length
    placed = bench.place(offsets)

    def draw() -> torch.Tensor:
        return torch.from_numpy(
            np.concatenate([bench.random.integers(len(w), size=batch * length) for w in weights])
        )

    def keyed(ids: torch.Tensor) -> hgt.KeyedJaggedTensor:
        return hgt.KeyedJaggedTensor(keys, bench.place(ids), offsets=placed)

    def pooled(features: Any) -> Any:
        return ours(features).values()

    def theirs_pooled(ids: torch.Tensor) -> Any:
        return fbgemm(ids, offsets)

    gradient = torch.randn(batch, sum(weight.shape[1] for weight in weights))
    # FBGEMM has one parameter, and a collection has one for each table.
    empty = EmptyFunction(tables, *gradient.shape)
    if not trains:
        return Race(
            Call(pooled, keyed, torch.Tensor.detach),
            {"FBGEMM": Call(theirs_pooled, read=torch.Tensor.detach)},
            draw,
            tolerance=1e-5,
            ceilings={AUTOGRAD: Call(empty)},
        )
    optimizer = hgt.optim.RowwiseAdagrad(ours.parameters(), lr=RATE)
    small = tables // 2
    return Race(
        Call(
            stepper(pooled, bench.place(gradient), optimizer),
            keyed,
            lambda _: list(ours.state_dict().values())[:small],
        ),
        {
            "FBGEMM": Call(
                stepper(theirs_pooled, gradient),
                read=lambda _: fbgemm.split_embedding_weights()[:small],
            )
        },
        draw,
        tolerance=1e-4,
        ceilings={AUTOGRAD: Call(stepper(empty, gradient))},
    )


def _shapes(make: Any) -> Any:
    case(tables=[26], widths=["16 to 256"], batch=[512], length=[3], runs_on="any")(make)
    case(tables=[200], widths=["64"], batch=[16, 512], length=[1], runs_on="any")(make)
    case(tables=[26], widths=["64"], batch=[2048], length=[8], runs_on="any")(make)
    return case(tables=[26], widths=["64"], batch=[16, 128, 2048], length=[1], runs_on="any")(make)


@_shapes
def forward(bench: Bench, tables: int, widths: str, batch: int, length: int) -> Race:
    """Forward pass, {tables} tables of width {widths}, {batch:,} bags of {length}"""
    return _race(bench, tables, widths, batch, length, trains=False)


@_shapes
def step(bench: Bench, tables: int, widths: str, batch: int, length: int) -> Race:
    """A whole step of row-wise Adagrad, {tables} tables of width {widths}, {batch:,} bags of {length}"""
    return _race(bench, tables, widths, batch, length, trains=True)
