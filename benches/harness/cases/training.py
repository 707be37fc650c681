"""Changing rows. Every contender works on the same table, and has its own optimiser state."""

from typing import Any

import torch
from torch import nn

import hostgather as hg
import hostgather.torch as hgt

from ..bench import Bench
from ..case import Call, Race, case
from ..steps import RATE, fbgemm_module, stepper

LENGTH, OWNED = 20, ["owned"]
# Ours, and torch's of the same name.
OPTIMIZERS = ["SGD", "Adagrad", "SparseAdam"]


def our_step(bench: Bench, feats: hg.UnifiedTensor, kind: str, gradient: torch.Tensor) -> Any:
    bench.need_torch_on_device()
    module = hgt.EmbeddingBag.from_pretrained(feats, freeze=False, mode="sum")
    offsets = bench.place(torch.arange(len(gradient)) * LENGTH)
    optimizer = getattr(hgt.optim, kind)(module.parameters(), lr=RATE)
    return stepper(lambda ids: module(ids, offsets), gradient, optimizer)


@case(memory=OWNED, width=[16, 64, 128, 512], bags=[4096], pattern=["uniform"], runs_on="any")
@case(memory=["borrowed"], width=[64], bags=[256, 4096], pattern=["power-law"], runs_on="any")
def rowwise_adagrad(bench: Bench, memory: str, width: int, bags: int, pattern: str) -> Race:
    """A whole step of row-wise Adagrad, {bags:,} bags of 20 {pattern} ids, width {width}, {memory}"""
    (feats, tensor), bags = bench.table(width, memory=memory), bench.size(bags, 5)
    gradient, offsets = bench.place(torch.randn(bags, width)), torch.arange(bags + 1) * LENGTH
    ours, fbgemm = (
        our_step(bench, feats, "RowwiseAdagrad", gradient),
        fbgemm_module([(len(feats), width)], tensor),
    )
    return Race(
        ours=ours,
        peers={"FBGEMM": stepper(lambda ids: fbgemm(ids, offsets), gradient)},
        inputs=bench.ids(len(feats), bags * LENGTH, pattern),
        writes=tensor,
        tolerance=1e-4,
    )


@case(memory=OWNED, width=[128], kind=OPTIMIZERS, bags=[4096], runs_on="any")
def optimizers(bench: Bench, memory: str, width: int, kind: str, bags: int) -> Race:
    """A whole step of `{kind}`, {bags:,} bags of 20 ids, width {width}"""
    (feats, tensor), bags = bench.table(width, memory=memory, gib=0.5), bench.size(bags, 5)
    gradient, offsets = bench.place(torch.randn(bags, width)), torch.arange(bags) * LENGTH
    torchs = nn.EmbeddingBag.from_pretrained(tensor, freeze=False, mode="sum", sparse=True)
    optimizer = getattr(torch.optim, kind)(torchs.parameters(), lr=RATE)
    return Race(
        ours=our_step(bench, feats, kind, gradient),
        peers={"torch": stepper(lambda ids: torchs(ids, offsets), gradient, optimizer)},
        inputs=bench.ids(len(feats), bags * LENGTH),
        writes=tensor,
        # A first step divides a gradient by its own size, which magnifies rounding near zero.
        tolerance=2e-3,
    )


@case(memory=["owned", "borrowed"], width=[96], ids=[5000, 100_000], runs_on="any")
def index_add(bench: Bench, memory: str, width: int, ids: int) -> Race:
    """`index_add_`, {ids:,} rows of {width} float32, {memory}"""
    (feats, tensor), rows = bench.table(width, memory=memory), torch.randn(bench.size(ids), width)
    placed = bench.place(rows)

    def ours(ids: torch.Tensor) -> None:
        feats.index_add_(ids, placed)

    torchs = Call(lambda ids: tensor.index_add_(0, ids, rows))
    return Race(ours, {"torch": torchs}, bench.ids(len(feats), ids), writes=tensor, tolerance=1e-5)


@case(memory=OWNED, width=[96], ids=[5000, 100_000], runs_on="any")
def assignment(bench: Bench, memory: str, width: int, ids: int) -> Race:
    """`feats[ids] = rows`, {ids:,} rows of {width} float32"""
    (feats, tensor), rows = bench.table(width, memory=memory), torch.randn(bench.size(ids), width)
    placed = bench.place(rows)
    return Race(
        ours=lambda ids: feats.__setitem__(ids, placed),
        peers={"`index_copy_`": Call(lambda ids: tensor.index_copy_(0, ids, rows))},
        # torch does not say which of repeated ids wins.
        inputs=lambda: torch.from_numpy(bench.random.choice(len(feats), len(rows), replace=False)),
        writes=tensor,
    )


@case(width=[32, 128], gib=[0.25])
def quantize(bench: Bench, width: int, gib: float) -> Race:
    """`quantize`, {gib} GiB in rows of {width} float32"""
    (feats, tensor), operators = bench.table(width, gib=gib), torch.ops.quantized
    torchs = Call(
        lambda _: operators.embedding_bag_byte_prepack(tensor),
        read=operators.embedding_bag_byte_unpack,
    )
    return Race(
        ours=Call(lambda _: feats.quantize(), read=lambda narrow: narrow[torch.arange(len(feats))]),
        peers={"`embedding_bag_byte_prepack`": torchs},
        expected=lambda _: tensor,
        tolerance=0.03,
        nbytes=tensor.nbytes,
    )
