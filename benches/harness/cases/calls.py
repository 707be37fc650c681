"""Calls so small that the time is that of getting in and out."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding_bag

import hostgather as hg
import hostgather.torch as hgt

from ..bench import Bench
from ..case import Call, Race, case
from ..steps import EmptyFunction, stepper

FEW, WIDTH, GIB = [1, 32], 64, 1 / 64


@case(ids=FEW, runs_on="any")
def index(bench: Bench, ids: int) -> Race:
    """`feats[ids]`, a batch of {ids}"""
    feats, tensor = bench.table(WIDTH, gib=GIB)
    peers = {"`index_select`": lambda ids: tensor.index_select(0, ids)}
    return Race(lambda ids: feats[ids], peers, bench.ids(len(feats), ids))


@case(ids=FEW)
def index_from_numpy(bench: Bench, ids: int) -> Race:
    """`feats[ids]` with NumPy, a batch of {ids}"""
    array = bench.table(WIDTH, gib=GIB)[1].numpy()
    feats, draw = hg.UnifiedTensor(array), bench.ids(len(array), ids)
    peers = {"`np.take`": lambda ids: np.take(array, ids, axis=0)}
    return Race(lambda ids: feats[ids], peers, lambda: draw().numpy())


@case(ids=FEW, runs_on="any")
def with_dtype(bench: Bench, ids: int) -> Race:
    """`gather(dtype=)`, a batch of {ids}"""
    feats, tensor = bench.table(WIDTH, gib=GIB)
    peers = {"`index_select().half()`": lambda ids: tensor.index_select(0, ids).half()}
    return Race(lambda ids: feats.gather(ids, dtype=torch.half), peers, bench.ids(len(feats), ids))


@case(ids=FEW, runs_on="any")
def with_bounds(bench: Bench, ids: int) -> Race:
    """`gather(bounds=)`, a batch of {ids}"""
    feats, tensor = bench.table(WIDTH, gib=GIB)
    peers = {"`index_select`": lambda ids: tensor.index_select(0, ids)}
    return Race(lambda ids: feats.gather(ids, bounds="zero"), peers, bench.ids(len(feats), ids))


@case(ids=FEW, runs_on="any")
def pooled(bench: Bench, ids: int) -> Race:
    """`gather_pooled`, a batch of {ids}"""
    (feats, tensor), offsets = bench.table(WIDTH, gib=GIB), torch.arange(0, ids, 8)
    placed = bench.place(offsets)
    return Race(
        ours=lambda ids: feats.gather_pooled(ids, placed),
        peers={"`embedding_bag`": lambda ids: embedding_bag(ids, tensor, offsets, mode="sum")},
        inputs=bench.ids(len(feats), ids),
        tolerance=1e-5,
    )


@case(ids=FEW, runs_on="any")
def embedding(bench: Bench, ids: int) -> Race:
    """`Embedding`, forward, a batch of {ids}"""
    bench.need_torch_on_device()
    feats, tensor = bench.table(WIDTH, gib=GIB)
    ours = hgt.Embedding.from_pretrained(feats, freeze=False)
    torchs = nn.Embedding.from_pretrained(tensor, freeze=False, sparse=True)  # type: ignore[no-untyped-call]
    ceilings = {"an empty `autograd.Function`": Call(EmptyFunction(1, ids, WIDTH))}
    return Race(ours, {"torch": torchs}, bench.ids(len(feats), ids), ceilings=ceilings)


@case(ids=FEW, runs_on="any")
def embedding_bag_module(bench: Bench, ids: int) -> Race:
    """`EmbeddingBag`, forward, a batch of {ids}"""
    bench.need_torch_on_device()
    (feats, tensor), offsets = bench.table(WIDTH, gib=GIB), torch.arange(0, ids, 8)
    ours, placed = hgt.EmbeddingBag.from_pretrained(feats, freeze=False), bench.place(offsets)
    torchs = nn.EmbeddingBag.from_pretrained(tensor, freeze=False, sparse=True)
    return Race(
        ours=lambda ids: ours(ids, placed),
        peers={"torch": lambda ids: torchs(ids, offsets)},
        inputs=bench.ids(len(feats), ids),
        tolerance=1e-5,
    )


@case(ids=FEW, runs_on="any")
def adagrad(bench: Bench, ids: int) -> Race:
    """A whole Adagrad step of an `Embedding`, a batch of {ids}"""
    bench.need_torch_on_device()
    (feats, tensor), gradient = bench.table(WIDTH, gib=GIB), bench.place(torch.randn(ids, WIDTH))
    ours = hgt.Embedding.from_pretrained(feats, freeze=False)
    torchs = nn.Embedding.from_pretrained(tensor, freeze=False, sparse=True)  # type: ignore[no-untyped-call]
    return Race(
        ours=stepper(ours, gradient, hgt.optim.Adagrad(ours.parameters())),
        peers={"torch": stepper(torchs, gradient, torch.optim.Adagrad(torchs.parameters()))},
        inputs=bench.ids(len(feats), ids),
        writes=tensor,
        tolerance=1e-5,
    )
