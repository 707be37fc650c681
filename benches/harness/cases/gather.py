"""Gathers, beside torch and NumPy on the very same memory."""

import numpy as np
import torch

from ..bench import Bench
from ..case import Call, Race, case

BATCHES = [512, 2048, 8192, 32_768]


def into_out(
    bench: Bench, width: int, dtype: str, memory: str, ids: int, back_to_back: bool = False
) -> Race:
    feats, tensor = bench.table(width, dtype, memory)
    out = torch.zeros(bench.size(ids), width, dtype=tensor.dtype)
    own = bench.place(out.clone())
    out = out.pin_memory() if bench.driver and bench.torch_has_device else out
    return Race(
        ours=lambda ids: feats.gather(ids, out=own),
        peers={"`index_select(out=)`": lambda ids: torch.index_select(tensor, 0, ids, out=out)},
        inputs=bench.ids(len(feats), ids),
        nbytes=out.nbytes,
        back_to_back=back_to_back,
    )


@case(memory=["owned", "borrowed"], width=[96], ids=BATCHES, runs_on="any")
def in_a_step(bench: Bench, memory: str, width: int, ids: int) -> Race:
    """`gather(out=)`, {ids:,} rows of {width} float32, {memory}"""
    return into_out(bench, width, "float32", memory, ids)


@case(memory=["owned"], width=[96], ids=BATCHES)
def back_to_back(bench: Bench, memory: str, width: int, ids: int) -> Race:
    """The same back to back, {ids:,} rows, {memory}"""
    return into_out(bench, width, "float32", memory, ids, back_to_back=True)


@case(memory=["owned"], width=[96], ids=[512, 32_768])
def from_numpy(bench: Bench, memory: str, width: int, ids: int) -> Race:
    """With NumPy alone, back to back, {ids:,} rows"""
    # The library's own threads then serve, as in a program without torch.
    bench.use_torch_threads(1)
    feats, tensor = bench.table(width, memory=memory)
    array, draw = tensor.numpy(), bench.ids(len(feats), ids)
    own, out = np.zeros((2, bench.size(ids), width), np.float32)
    return Race(
        ours=lambda ids: feats.gather(ids, out=own),
        # In the mode that reports bad ids, NumPy gathers into a copy of `out`.
        peers={"`take(out=)`": lambda ids: array.take(ids, 0, out, "clip")},
        inputs=lambda: draw().numpy(),
        nbytes=out.nbytes,
        back_to_back=True,
    )


@case(dtype=["int8"], width=[47], ids=[200_000], memory=["owned"], runs_on="any")
@case(
    dtype=["float32"],
    width=[1, 16, 100, 128, 602, 1024],
    ids=[200_000],
    memory=["owned"],
    runs_on="any",
)
def by_width(bench: Bench, dtype: str, width: int, ids: int, memory: str) -> Race:
    """`feats[ids]`, {ids:,} rows of {width} {dtype}"""
    feats, tensor = bench.table(width, dtype, memory, gib=2)
    out = torch.zeros(bench.size(ids), width, dtype=tensor.dtype)
    return Race(
        ours=lambda ids: feats[ids],
        peers={
            "`index_select(out=)`": lambda ids: torch.index_select(tensor, 0, ids, out=out),
            "`index_select`": lambda ids: tensor.index_select(0, ids),
        },
        ceilings={"a plain copy": Call(lambda _: out.copy_(tensor[: len(out)]))},
        inputs=bench.ids(len(feats), ids),
        nbytes=out.nbytes,
    )


@case(width=[128], ids=[2048, 200_000], runs_on="any")
def converting(bench: Bench, width: int, ids: int) -> Race:
    """{ids:,} rows of {width} float16, as float32"""
    feats, tensor = bench.table(width, "float16")
    return Race(
        ours=lambda ids: feats.gather(ids, dtype=torch.float32),
        peers={"`index_select().float()`": lambda ids: tensor.index_select(0, ids).float()},
        inputs=bench.ids(len(feats), ids),
    )
