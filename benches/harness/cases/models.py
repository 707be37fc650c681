"""Models on a GPU whose tables stay on the host, beside torch's modules on the CPU and a copy."""

from typing import Any

import numpy as np
import torch

import hostgather.torch as hgt

from ..bench import Bench
from ..case import Call, Race, case
from ..inputs import fill
from ..steps import RATE, stepper

TABLES, WIDTH = 26, 64
SETTLING_CALLS = 36


def _collection(device: str, most_rows: int) -> Any:
    rows = np.geomspace(4, most_rows, TABLES).astype(int).tolist()
    configs = [
        hgt.EmbeddingBagConfig(count, WIDTH, f"t{at}", init_fn=fill)
        for at, count in enumerate(rows)
    ]
    return hgt.EmbeddingBagCollection(configs, device=device)


def _race(bench: Bench, batch: int, length: int, trains: bool) -> Race:
    bench.need_torch_on_device()
    ours = bench.kept(_collection, bench.device, bench.size(20_000_000))
    weights = [weight.detach()[:] for weight in ours.state_dict().values()]
    theirs = torch.nn.ModuleList(
        torch.nn.EmbeddingBag.from_pretrained(weight, False, mode="sum", sparse=True)
        for weight in weights
    )
    keys, batch = list(ours.embedding_bags), bench.size(batch, 4)
    offsets = bench.place(torch.arange(TABLES * batch + 1) * length)

    def draw() -> torch.Tensor:
        ids = [bench.random.integers(len(weight), size=(batch, length)) for weight in weights]
        return torch.from_numpy(np.stack(ids))

    def keyed(ids: torch.Tensor) -> hgt.KeyedJaggedTensor:
        return hgt.KeyedJaggedTensor(keys, bench.place(ids.flatten()), offsets=offsets)

    def joined(features: Any) -> Any:
        return ours(features).values()

    def one_by_one(modules: Any) -> Any:
        return lambda ids: torch.cat([one(bags) for one, bags in zip(modules, ids, strict=True)], 1)

    for _ in range(bench.size(SETTLING_CALLS, 1)):
        joined(keyed(draw()))
        bench.wait()
    in_turn, on_cpu = one_by_one(list(ours.embedding_bags.values())), one_by_one(theirs)
    if not trains:
        return Race(
            Call(joined, keyed),
            {
                "torch on the CPU, then a copy": on_cpu,
                "our tables in turn": Call(in_turn, bench.place),
            },
            draw,
            tolerance=1e-5,
        )

    gradient = bench.place(torch.randn(batch, TABLES * WIDTH))
    optimizer = hgt.optim.SGD(ours.parameters(), lr=RATE)
    # All step the same memory, so each answer is what its step adds to the smallest tables.
    small = weights[: TABLES // 2]
    before: list[torch.Tensor] = []

    def stepping(forward: Any, optimizer: Any, place: Any) -> Call:
        def prepare(ids: torch.Tensor) -> Any:
            before[:] = [weight.clone() for weight in small]
            return place(ids)

        def change(_: None) -> list[torch.Tensor]:
            return [weight - old for weight, old in zip(small, before, strict=True)]

        return Call(stepper(forward, gradient, optimizer), prepare, change)

    return Race(
        stepping(joined, optimizer, keyed),
        {
            "torch on the CPU, with copies": stepping(
                on_cpu, torch.optim.SGD(theirs.parameters(), lr=RATE), torch.Tensor.cpu
            ),
            "our tables in turn": stepping(in_turn, optimizer, bench.place),
        },
        draw,
        tolerance=1e-3,
    )


@case(batch=[128, 2048], length=[1], runs_on="gpu")
@case(batch=[2048], length=[8], runs_on="gpu")
def forward(bench: Bench, batch: int, length: int) -> Race:
    """Forward pass, 26 tables of up to 20 million rows, {batch:,} bags of {length}"""
    return _race(bench, batch, length, trains=False)


@case(batch=[128, 2048], length=[1], runs_on="gpu")
@case(batch=[2048], length=[8], runs_on="gpu")
def step(bench: Bench, batch: int, length: int) -> Race:
    """A whole step of SGD on those, {batch:,} bags of {length}"""
    return _race(bench, batch, length, trains=True)
