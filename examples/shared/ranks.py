"""Running as one of several ranks, under torchrun. Alone, none of this does anything."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

# Import this before there is a process group. If an optimiser imported it later, it would keep the
# group alive past its destruction, and the group's threads can abort a process that is exiting.
import torch.distributed.nn

import hostgather as hg

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextlib.contextmanager
def joined(device: str) -> Iterator[str]:
    """Joins the other ranks, and gives this one's device. Only the first rank prints."""
    if "LOCAL_RANK" not in os.environ:
        yield device
        return
    if device.startswith("cuda"):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.startswith("cuda") else "gloo")
    with contextlib.redirect_stdout(None) if rank() else contextlib.nullcontext():
        yield device
    wait_for_all()
    dist.destroy_process_group()


def wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()


def open_store(path: Path) -> hg.FeatureStore:
    """The same store on every rank. The first makes it, if it is not there."""
    if rank() == 0 and not (path / "hostgather.json").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        hg.FeatureStore.create(path)
    wait_for_all()
    return hg.FeatureStore.open(path)


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """Adds the other ranks' tensors to this one."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def from_each(value: T) -> list[T]:
    """Every rank's value, in their order."""
    values = [value] * count()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values
