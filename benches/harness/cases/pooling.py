"""Pooling bags of rows, beside torch on the very same memory. Its CPU kernels are FBGEMM's."""

from dataclasses import replace

import torch
from torch.nn.functional import embedding_bag
from torch.utils.dlpack import from_dlpack

import hostgather as hg

from ..bench import Bench
from ..case import Race, case

OWNED, BAGS = ["owned"], [4096]


def bags_of(bench: Bench, bags: int, length: int) -> torch.Tensor:
    return torch.arange(0, bench.size(bags * length), length)


def race(
    bench: Bench,
    table: tuple[hg.UnifiedTensor, torch.Tensor],
    bags: int,
    length: int = 20,
    mode: str = "sum",
    pattern: str = "uniform",
) -> Race:
    (feats, tensor), offsets, count = table, bags_of(bench, bags, length), bags * length
    weights = torch.rand(bench.size(count), dtype=tensor.dtype) if mode == "weighted sum" else None
    mode, own_offsets, own_weights = mode.split()[-1], bench.place(offsets), bench.place(weights)

    def torchs(ids: torch.Tensor) -> torch.Tensor:
        return embedding_bag(ids, tensor, offsets, mode=mode, per_sample_weights=weights)

    return Race(
        ours=lambda ids: feats.gather_pooled(ids, own_offsets, mode=mode, weights=own_weights),
        peers={"`embedding_bag`": torchs},
        inputs=bench.ids(len(feats), count, pattern),
        # With 16-bit floats, torch may round partial sums.
        tolerance=1e-4 if tensor.dtype == torch.float32 else 0.1,
        nbytes=count * tensor[0].nbytes,
    )


@case(memory=OWNED, width=[16, 32, 64, 72, 80, 128, 512], bags=BAGS, runs_on="any")
@case(memory=["borrowed"], width=[64, 128], bags=BAGS, runs_on="any")
def by_width(bench: Bench, memory: str, width: int, bags: int) -> Race:
    """Sums of {bags:,} bags of 20 rows of {width} float32, {memory}"""
    table = _, tensor = bench.table(width, memory=memory)

    def in_order(ids: torch.Tensor) -> torch.Tensor:
        first = min(int(ids[0]), len(tensor) - len(ids))
        return tensor[first : first + len(ids)].sum().reshape(1)

    return replace(race(bench, table, bags), ceilings={"summing as many rows in order": in_order})


@case(memory=OWNED, width=[64], bags=[128], length=[20], pattern=["uniform"], runs_on="any")
@case(memory=OWNED, width=[64], bags=[16_384], length=[1, 3], pattern=["uniform"], runs_on="any")
@case(memory=OWNED, width=[64], bags=[1024], length=[100], pattern=["power-law"], runs_on="any")
def by_length(bench: Bench, memory: str, width: int, bags: int, length: int, pattern: str) -> Race:
    """Sums of {bags:,} bags of {length}, {pattern} ids, {width} float32"""
    return race(bench, bench.table(width, memory=memory), bags, length, pattern=pattern)


@case(
    memory=OWNED,
    dtype=["float32"],
    width=[64],
    mode=["weighted sum", "mean", "max"],
    bags=BAGS,
    runs_on="any",
)
@case(memory=OWNED, dtype=["float16", "bfloat16"], width=[128], mode=["sum"], bags=BAGS)
def by_kind(bench: Bench, memory: str, dtype: str, width: int, mode: str, bags: int) -> Race:
    """The {mode} of {bags:,} bags of 20 rows of {width} {dtype}"""
    return race(bench, bench.table(width, dtype, memory), bags, mode=mode)


@case(width=[64, 256], bags=BAGS, runs_on="any")
def quantized(bench: Bench, width: int, bags: int) -> Race:
    """Sums of {bags:,} bags of 20 rows of {width} int8"""
    (feats, tensor), offsets = bench.table(width), bags_of(bench, bags, 20)
    narrow, placed, operators = feats.quantize(), bench.place(offsets), torch.ops.quantized
    # On huge pages, as ours is.
    packed = from_dlpack(hg.zeros((len(tensor), width + 8), torch.uint8))
    packed.copy_(operators.embedding_bag_byte_prepack(tensor))
    torchs = operators.embedding_bag_byte_rowwise_offsets
    return Race(
        ours=lambda ids: narrow.gather_pooled(ids, placed),
        peers={"`embedding_bag_byte_rowwise_offsets`": lambda ids: torchs(packed, ids, offsets)},
        inputs=bench.ids(len(feats), bags * 20),
        # The two round differently.
        tolerance=0.3,
        nbytes=bags * 20 * width,
    )
