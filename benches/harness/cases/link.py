"""What only a GPU can show: reads across the link, the cache, and the cost of queueing a call."""

import dataclasses
import statistics
import time
from typing import Any
from unittest import SkipTest

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

import hostgather as hg

from ..baselines import STYLES, baseline
from ..bench import Bench
from ..case import Call, Function, Race, as_is, case
from ..driver import Driver
from ..inputs import GIB, power_law_edges
from ..machine import memory_bytes
from ..report import duration

IDS, WIDTH, LARGE_GIB = 200_000, 128, 8
SETTLING_CALLS = 36
# How we are called: whether the ids stay on the host, and the route.
WAYS = {
    "the direct route": (False, "direct"),
    "the default, with ids on the host": (True, None),
    "the split route, with ids on the GPU": (False, "split"),
}
SHARED_WAYS = list(WAYS)[1:]


def cache_a_fifth(bench: Bench, feats: hg.UnifiedTensor, count: int, hits: float) -> Any:
    """Caches every fifth row, and returns inputs in which that part of the ids names one."""
    is_hot = np.zeros(len(feats), np.uint8)
    is_hot[::5] = 1
    budget = int(is_hot.sum()) * 4 * WIDTH + len(feats) // 4 + 64
    assert feats.cache(budget, scores=is_hot) == is_hot.sum()
    bench.cleanup.callback(feats.cache, 0)

    def draw() -> torch.Tensor:
        misses = (torch.rand(count) >= hits) * torch.randint(1, 5, (count,))
        return torch.randint(len(feats) // 5, (count,)) * 5 + misses

    return draw


def beside_baselines(
    bench: Bench,
    gib: float,
    row_bytes: int,
    count: int,
    way: str = "the direct route",
    hits: float = 0,
) -> Race:
    if not bench.is_tiny and gib * GIB > 0.7 * memory_bytes("MemTotal", "/proc/meminfo"):
        raise SkipTest(f"a table of {gib} GiB does not fit in memory")
    # Pinning takes long, so the tables of every width are views of one.
    memory, count = bench.table(4096, "uint8", gib=gib)[1].view(-1), bench.size(count, 256)
    tensor = memory[: len(memory) - len(memory) % row_bytes].view(-1, row_bytes)
    table = tensor.numpy().view(np.uint8 if row_bytes % 4 else np.uint32)
    feats = bench.cleanup.enter_context(hg.UnifiedTensor(table, bench.device))
    driver = bench.cleanup.enter_context(Driver())
    pinned = driver.allocate_pinned(count * row_bytes).view(table.dtype).reshape(count, -1)
    out, staged = driver.allocate(pinned.nbytes), torch.from_numpy(pinned.view(np.uint8))

    def through_the_host(ids: torch.Tensor) -> None:
        torch.index_select(tensor, 0, ids, out=staged)
        driver.upload(out, pinned)

    peers = {style.name: baseline(style, driver, table, pinned, out) for style in STYLES}
    peers["`index_select`, then a copy"] = Call(
        through_the_host, read=lambda _: driver.download(np.empty_like(pinned), out)
    )

    def uniform() -> torch.Tensor:
        return torch.from_numpy(bench.random.integers(len(table), size=count))

    inputs = cache_a_fifth(bench, feats, count, hits) if hits else uniform
    ids_stay_on_host, route = WAYS[way]
    # Beside torch's ids, the rows would be torch's, which has no device on the simulator.
    on_host = as_is if bench.torch_has_device else torch.Tensor.numpy
    ours = Call(
        lambda ids: feats.gather(ids, device=bench.device, route=route),
        on_host if ids_stay_on_host else bench.place,
    )
    for _ in range(bench.size(SETTLING_CALLS, 1)):
        ours.run(ours.prepare(inputs()))
        bench.wait()
    return Race(
        ours=ours,
        peers=peers,
        ceilings={"a pinned copy": Call(lambda _: driver.upload(out, pinned))},
        inputs=inputs,
        nbytes=pinned.nbytes,
    )


@case(gib=[0.4, 64], row_bytes=[47, 188, 400, 512, 4096], ids=[IDS], runs_on="gpu")
def baselines(bench: Bench, gib: float, row_bytes: int, ids: int) -> Race:
    """The direct route, {ids:,} rows of {row_bytes} bytes from {gib} GiB"""
    return beside_baselines(bench, gib, row_bytes, ids)


@case(gib=[64], way=SHARED_WAYS, row_bytes=[47, 188, 400, 512], runs_on="gpu")
def shared(bench: Bench, gib: float, way: str, row_bytes: int) -> Race:
    """200,000 rows of {row_bytes} bytes from {gib} GiB by {way}"""
    return beside_baselines(bench, gib, row_bytes, IDS, way)


@case(gib=[64], way=SHARED_WAYS, row_bytes=[47, 512], runs_on="gpu")
def shared_in_a_step(bench: Bench, gib: float, way: str, row_bytes: int) -> Race:
    """A step that multiplies, gathers those rows of {row_bytes} bytes by {way}, and multiplies"""
    race, side = beside_baselines(bench, gib, row_bytes, IDS, way), bench.size(4096, 8)
    device = bench.device if bench.torch_has_device else "cpu"
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device)

    def in_a_step(call: Any) -> Call:
        def step(ids: Any) -> Any:
            matrix @ matrix @ matrix
            rows = call.run(ids)
            matrix @ matrix @ matrix
            return rows

        return Call(step, call.prepare, call.read)

    return dataclasses.replace(
        race,
        ours=in_a_step(race.ours),
        peers={name: in_a_step(call) for name, call in race.peers.items()},
        ceilings={name: in_a_step(call) for name, call in race.ceilings.items()},
        nbytes=0,
    )


@case(gib=[64], way=SHARED_WAYS, runs_on="gpu")
def shared_with_a_cache(bench: Bench, gib: float, way: str) -> Race:
    """Rows of 512 bytes by {way}, with a fifth of {gib} GiB cached and 80% of the ids in it"""
    return beside_baselines(bench, gib, 4 * WIDTH, IDS, way, hits=0.8)


@case(full_size=[False], row_bytes=[47, 188, 400, 512], runs_on="gpu")
def filling(bench: Bench, full_size: bool, row_bytes: int) -> str:
    """Filling the pinned ring with rows of {row_bytes} bytes from 2 GiB, over `index_select(out=)`"""
    # A batch that fits the ring never waits for a copy, and the simulator copies nothing until then.
    # So the call's own time is the CPU's on the simulator too, given `--set full_size=1`.
    bench.cleanup.callback(setattr, bench, "is_tiny", bench.is_tiny)
    bench.is_tiny = bench.is_tiny and not full_size
    feats, tensor = bench.table(row_bytes, "uint8", gib=2)
    feats.set_plan("cpu_share=1")
    bench.cleanup.callback(feats.set_plan, "auto")
    draw = bench.ids(len(feats), min(IDS, (28 << 20) // row_bytes))
    ids = draw()
    out, rows = tensor[ids], bench.place(tensor[ids] * 0)
    calls: list[Function] = [
        lambda ids: torch.index_select(tensor, 0, ids, out=out),
        lambda ids: feats.gather(ids.numpy(), out=rows),
    ]
    calls[1](ids)
    assert torch.equal(from_dlpack(rows.copy_to("cpu")) if bench.is_simulated else rows.cpu(), out)

    def seconds(call: Any) -> float:
        ids = draw()
        bench.wait()
        bench.do_framework_work()
        started = time.perf_counter()
        call(ids)
        return time.perf_counter() - started

    turns = [[seconds(call) for call in calls] for _ in range(bench.size(25, 1))]
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    return (
        "not timed"
        if bench.is_tiny
        else f"{theirs / ours:.2f} ({out.nbytes / ours / 1e9:.1f} GB/s)"
    )


@case(row_bytes=[47, 188, 400, 1536, 2408], runs_on="gpu")
def requests(bench: Bench, row_bytes: int) -> str:
    """128-byte lines (32-byte sectors) asked of the host for a row of {row_bytes} bytes"""
    if not (bench.driver and bench.is_simulated):
        return "only the simulator counts them"
    race, counts = beside_baselines(bench, 1, row_bytes, IDS), []
    kernels: dict[str, Any] = {style.name: race.peers[style.name] for style in STYLES}
    ids = race.inputs()
    for name, call in {"hostgather": race.ours, **kernels}.items():
        argument = call.prepare(ids)
        bench.wait()
        before = bench.driver.host_requests()
        call.run(argument)
        bench.wait()
        lines, sectors = (bench.driver.host_requests() - before) / len(ids)
        counts.append(f"{name} {lines:.2f} ({sectors:.2f})")
    return "; ".join(counts)


def with_plan(bench: Bench, plan: str, inputs: Any = None) -> Race:
    feats, tensor = bench.table(WIDTH, gib=LARGE_GIB)
    feats.set_plan(plan)
    bench.cleanup.callback(feats.set_plan, "auto")
    return Race(
        ours=lambda ids: feats.gather(ids, route="direct"),
        inputs=inputs or bench.ids(len(feats), IDS),
        expected=lambda ids: tensor[ids],
        nbytes=IDS * tensor[0].nbytes,
    )


@case(
    plan=["order=on", "order=off", *(f"order=off,sms={sms}" for sms in (1, 2, 4, 8, 32))],
    runs_on="gpu",
)
def plans(bench: Bench, plan: str) -> Race:
    """200,000 rows of 512 bytes from 8 GiB, with `{plan}`"""
    return with_plan(bench, plan)


@case(hits=[0.8, 1], runs_on="gpu")
def cache(bench: Bench, hits: float) -> Race:
    """The same unordered, with a fifth of the rows cached and {hits:.0%} of the ids in them"""
    feats = bench.table(WIDTH, gib=LARGE_GIB)[0]
    return with_plan(bench, "order=off", cache_a_fifth(bench, feats, bench.size(IDS), hits))


@case(algorithm=["sgd", "rowwise-adagrad", "adagrad", "adam"], runs_on="gpu")
def steps(bench: Bench, algorithm: str) -> Race:
    """`Optimizer.step` with `{algorithm}`, 200,000 rows of 512 bytes from 2 GiB"""
    (feats, tensor), gradients = bench.table(WIDTH, gib=2), torch.randn(bench.size(IDS), WIDTH)
    on_gpu, on_cpu = (hg.Optimizer(table, algorithm, lr=0.1) for table in (feats, feats.to("cpu")))
    placed = bench.place(gradients)
    return Race(
        ours=lambda ids: on_gpu.step(ids, placed, route="direct"),
        peers={"our CPU route": lambda ids: on_cpu.step(ids, gradients)},
        # A GPU sums repeats in any order, and Adagrad and Adam magnify that in a sum near zero.
        inputs=lambda: torch.from_numpy(bench.random.choice(len(feats), len(gradients), False)),
        writes=tensor,
        tolerance=1e-4,
        nbytes=gradients.nbytes,
    )


@case(
    ids=[1, 1024],
    call=["feats[ids]", "feats.gather(ids, out=out)", "on_gpu.index_select(0, ids)"],
    runs_on="gpu",
)
def queueing(bench: Bench, ids: int, call: str) -> str:
    """`{call}`, a batch of {ids:,}"""
    bench.need_torch_on_device()
    (feats, tensor), repeats = bench.table(WIDTH, gib=0.5), 200
    given = bench.ids(len(feats), ids)()
    names = {"feats": feats, "on_gpu": bench.place(tensor), "ids": bench.place(given)}
    run = eval(f"lambda: {call}", names | {"out": bench.place(tensor[given] * 0)})
    assert torch.equal(run().cpu(), tensor[given])

    def seconds() -> tuple[float, float]:
        cuda: Any = torch.cuda
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        # While the GPU sleeps the calls pile up, so neither side's time includes the other's.
        cuda._sleep(50_000_000)
        start.record()
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        host = time.perf_counter() - started
        end.record()
        end.synchronize()
        return host / repeats, start.elapsed_time(end) / 1e3 / repeats

    host, gpu = map(min, zip(*(seconds() for _ in range(4)), strict=True))
    return f"{duration(host)} of the host's time, and {duration(gpu)} of the GPU's"


@case(nodes=[20_000], share=[0.01, 0.05, 0.1], runs_on="gpu")
def loader_cache(bench: Bench, nodes: int, share: float) -> str:
    """Hits with {share:.0%} of a graph's rows cached, over those of the best static choice"""
    sources, targets = power_law_edges(nodes, 10 * nodes)
    sampler = hg.NeighborSampler(hg.Graph.from_edges(sources, targets, nodes), [10, 5])
    table, seeds = hg.zeros((nodes, 4)), bench.random.choice(nodes, nodes // 100, replace=False)
    options: Any = {"batch_size": 64, "sampler": sampler, "shuffle": True}
    trace = hg.Loader({}, seeds, **options)
    visits = np.bincount(np.concatenate([b.ids for _ in range(20) for b in trace]), minlength=nodes)
    loader = hg.Loader({"x": table}, seeds, device=bench.device, **options)
    rows, hits = loader.cache(int(share * nodes) * 16 + nodes // 4)["x"], 0
    # Rows with as many visits are gathered together, and only once.
    for count in np.unique(visits[visits > 0]):
        table.gather(np.flatnonzero(visits == count), device=bench.device)
        hits += int(count) * table.stats(reset=True)["cache_hits"]
    best = np.sort(visits)[-rows:].sum()
    by_degree = visits[np.argsort(-np.bincount(sources, minlength=nodes))[:rows]].sum()
    return f"`loader.cache` {hits / best:.1%}; by degree {by_degree / best:.1%}"
