"""Gives every public call an absurd size, each in a child with little memory and time.

    absurd.py FOLDER [PART OF A NAME]

It prints what became of each, as JSON. A call may succeed or raise an ordinary error.
"""

import inspect
import json
import os
import resource
import signal
import sys
import traceback
import warnings

import numpy as np

import hostgather as hg

SPARE_BYTES, CPU_SECONDS = 128 << 20, 10
ORDINARY = MemoryError, ValueError, OverflowError, IndexError, KeyError, OSError
# The first could be addressed, the second wraps when it is multiplied, and the third fits no word.
COUNTS = 1 << 40, (1 << 63) - 1, 1 << 70
# As int64 they need 8 GiB. Their own pages are never written, and so take no memory.
MANY = np.zeros(1 << 30, np.uint8)
# Few enough to be checked, and more than the spare memory once there is a row for each.
SOME = MANY[: 1 << 16]
# Edges are counted before room is made for them, which an unoptimised build does slowly.
EDGES = MANY[: 1 << 25]
WIDE = np.zeros((4, 1 << 20), np.float32)
ONE, ROW = np.zeros(1, np.int64), np.ones(4, np.float32)


def table():
    return hg.UnifiedTensor(np.ones((10, 4), np.float32))


def wide():
    return hg.UnifiedTensor(WIDE)


def tall():
    return hg.UnifiedTensor(MANY.view(np.float32)[:, None])


def on_disk(**options):
    np.save("x.npy", WIDE)
    return hg.open("x.npy", residency="disk", **options)


def store(**tables):
    made = hg.FeatureStore.create("store")
    made.update(tables)
    return made


def graph():
    return hg.Graph.from_edges([0, 1], [1, 0])


def typed_graph(sources=ONE, num_nodes=None):
    return hg.TypedGraph.from_edges({("a", "to", "a"): (sources, sources)}, num_nodes)


def sample(seeds):
    return hg.NeighborSampler(graph(), [1]).sample(seeds)


def with_raw_ids():
    return wide().with_id_map(hg.IdMap(range(len(WIDE))))


def optimizer(feats=None):
    return hg.Optimizer(table() if feats is None else feats, "adam", lr=0.1)


def first_batch(seeds=ONE, feats=None, **options):
    tables = {"x": table() if feats is None else feats}
    return next(iter(hg.Loader(tables, seeds, **{"batch_size": 1, **options})))


# By public name. A function with an argument is called with each of `COUNTS`.
CASES = {
    "zeros": [lambda n: hg.zeros(n), lambda n: hg.zeros((0, n, n)), lambda n: hg.zeros(1, numa=n)],
    "open": [
        lambda n: on_disk(disk_cache_bytes=n)[ONE],
        lambda n: on_disk(shape=(n, -1)),
        lambda n: on_disk(offset=n, dtype="uint8"),
    ],
    "UnifiedTensor": [
        lambda: hg.UnifiedTensor(MANY, copy=True),
        lambda: hg.UnifiedTensor(np.broadcast_to(ROW, (1 << 40, 4)), copy=True),
        lambda n: hg.UnifiedTensor(ROW, n),
    ],
    "UnifiedTensor.__getitem__": [
        lambda: table()[MANY],
        lambda: wide()[SOME],
        lambda: wide()[SOME, : 1 << 19],
        lambda: on_disk()[SOME],
        lambda n: table()[n],
        lambda n: table()[range(n)],
    ],
    "UnifiedTensor.__setitem__": [
        lambda: table().__setitem__(MANY, 1),
        lambda: table().__setitem__(MANY, ROW),
        lambda: wide().__setitem__(SOME, [1]),
    ],
    "UnifiedTensor.gather": [
        lambda: table().gather(MANY, dtype="float16"),
        lambda: table().gather(np.broadcast_to(0, 1 << 40)),
        lambda n: table().gather([n], bounds="remainder"),
        lambda n: table().gather(ONE, max_sms=n),
    ],
    "UnifiedTensor.gather_arrow": [lambda: table().gather_arrow(MANY)],
    "UnifiedTensor.index_add_": [lambda: table().index_add_(MANY, ROW)],
    "UnifiedTensor.prefetch": [lambda: on_disk().prefetch(MANY)],
    "UnifiedTensor.quantize": [lambda: tall().quantize()],
    "UnifiedTensor.cache": [lambda n: table().cache(n), lambda: tall().cache(1, scores=MANY)],
    "UnifiedTensor.tune": [lambda: table().tune(MANY)],
    "UnifiedTensor.set_plan": [lambda n: table().set_plan(f"sms={n}")],
    "UnifiedTensor.size": [lambda n: table().size(n)],
    "UnifiedTensor.__array__": [lambda: np.array(tall(), np.float64)],
    "UnifiedTensor.__dlpack__": [lambda: tall().__dlpack__(copy=True)],
    "FeatureStore.create": [lambda n: hg.FeatureStore.create("store", disk_cache_bytes=n)],
    "FeatureStore.open": [lambda n: hg.FeatureStore.open(store().path, disk_cache_bytes=n)],
    "FeatureStore.__setitem__": [lambda: store(x=np.broadcast_to(ROW, (1 << 40, 4)))],
    "FeatureStore.gather": [lambda: store(x=WIDE).gather(SOME, ["x"])],
    "FeatureStore.import_": [lambda n: (on_disk(), store().import_("x", "x.npy", shape=(n, n)))],
    "Graph.from_edges": [
        lambda: hg.Graph.from_edges(EDGES, EDGES),
        lambda n: hg.Graph.from_edges([0], [0], n),
        lambda n: hg.Graph.from_edges([n], [0]),
    ],
    "NeighborSampler": [lambda n: hg.NeighborSampler(graph(), [n]).sample(ONE)],
    "NeighborSampler.sample": [
        lambda: hg.NeighborSampler(graph(), [1]).sample(MANY),
        lambda: hg.NeighborSampler(graph(), [10**8], replace=True).sample(ONE),
        lambda n: hg.NeighborSampler(graph(), [n], replace=True).sample(ONE),
    ],
    "knn_graph": [
        lambda: hg.knn_graph(np.random.rand(15000, 2), 15000),
        lambda: hg.knn_graph(tall(), 1),
        lambda n: hg.knn_graph(np.eye(3), n),
    ],
    "Loader": [
        lambda: first_batch(MANY),
        lambda: first_batch(MANY[: 12 << 20], shuffle=True),
        lambda: first_batch(SOME, wide(), batch_size=len(SOME)),
        lambda n: first_batch(batch_size=n),
        lambda n: first_batch(prefetch=n),
        lambda n: first_batch(SOME, prefetch=n, threads=n),
        lambda n: first_batch(world_size=n),
    ],
    "Loader.set_epoch": [lambda n: hg.Loader({"x": table()}, ONE, batch_size=1).set_epoch(n)],
    "Loader.cache": [lambda n: hg.Loader({"x": table()}, ONE, batch_size=1).cache(n)],
    "FeatureStore.update": [lambda: store().update(x=np.broadcast_to(ROW, (1 << 40, 4)))],
    "FeatureStore.append": [
        lambda: store(x=ROW[None]).append("x", np.broadcast_to(ROW, (1 << 40, 4)))
    ],
    "TypedGraph.from_edges": [
        lambda: typed_graph(EDGES),
        lambda n: typed_graph(num_nodes={"a": n}),
    ],
    "NodeSeeds": [lambda: sample(hg.NodeSeeds(MANY))],
    "LinkSeeds": [lambda: sample(hg.LinkSeeds(MANY, MANY))],
    "Negatives": [
        lambda n: sample(hg.LinkSeeds(ONE, ONE, negatives=hg.Negatives("binary", n))),
        lambda n: sample(hg.LinkSeeds(ONE, ONE, negatives=hg.Negatives("triplet", n))),
        lambda: sample(hg.LinkSeeds(ONE, ONE, negatives=hg.Negatives(source_weights=MANY))),
    ],
    "IdMap": [lambda: hg.IdMap(MANY), lambda n: hg.IdMap(range(n)), lambda n: hg.IdMap([n])],
    "IdMap.from_values": [lambda n: hg.IdMap.from_values(range(n))],
    "IdMap.add_values": [lambda: hg.IdMap().add_values(MANY)],
    "IdMap.extend": [lambda: hg.IdMap().extend(MANY)],
    "IdMap.to_rows": [lambda: hg.IdMap([0]).to_rows(MANY), lambda n: hg.IdMap([0]).to_rows([1], n)],
    "IdMap.to_ids": [
        lambda: hg.IdMap([0]).to_ids(MANY),
        lambda: hg.IdMap(["a" * (1 << 20)]).to_ids(SOME),
    ],
    "UnifiedTensor.lookup": [
        lambda: with_raw_ids().lookup(MANY),
        lambda: with_raw_ids().lookup(SOME),
    ],
    "UnifiedTensor.gather_pooled": [
        lambda: wide().gather_pooled(SOME[:, None]),
        lambda: table().gather_pooled(ONE, MANY),
        lambda n: table().gather_pooled(ONE, [n]),
        lambda n: table().gather_pooled(ONE, ONE, padding_idx=n),
    ],
    "FeatureStore.import_graph": [
        lambda n: store(edge=np.array([[0, 1]])).import_graph("g", "edge", num_nodes=n)
    ],
    "Optimizer": [lambda: optimizer(tall())],
    "Optimizer.step": [
        lambda: optimizer().step(MANY, ROW[None], offsets=ONE),
        lambda n: optimizer().step(ONE, ROW[None], offsets=[n]),
    ],
}

# Their arguments are names, paths, flags or things that exist already.
WITHOUT_A_SIZE = """
Batch Graph TypedGraph load_backend UnifiedTensor.plan UnifiedTensor.stats UnifiedTensor.to
UnifiedTensor.with_id_map FeatureStore.verify FeatureStore.import_edges FeatureStore.import_all Graph.load Graph.names Graph.save IdMap.load
IdMap.names IdMap.save TypedGraph.from_ogb TypedGraph.in_degrees TypedGraph.load TypedGraph.names
TypedGraph.save TypedGraph.to_edges Loader.stats
""".split()  # noqa: SIM905


def public_calls():
    """The names of the package's functions, classes and methods that take an argument."""
    for name, value in vars(hg).items():
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        if name.startswith("_") or not callable(value) or is_error:
            continue
        methods = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else []
        ours = [
            (f"{name}.{method}", call)
            for method, call in methods
            if not method.startswith("_") and call.__module__.startswith("hostgather")
        ]
        for full_name, call in [(name, value), *ours]:
            if inspect.signature(call).parameters.keys() - {"self"}:
                yield full_name


def attempt(call, arguments):
    """Runs in the child."""
    with open("/proc/self/statm") as statm:
        most = int(statm.read().split()[0]) * resource.getpagesize() + SPARE_BYTES
    for limit, value in [("AS", most), ("CPU", CPU_SECONDS), ("FSIZE", 1 << 30), ("CORE", 0)]:
        resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (value, value))
    # A child that waits for ever uses no CPU time.
    signal.alarm(12 * CPU_SECONDS)
    warnings.simplefilter("ignore")
    try:
        call(*arguments)
    except (*ORDINARY, hg.DeviceError):
        pass
    except TypeError as error:
        # That is how PyO3 refuses a number that is too large for a field of options.
        if not isinstance(error.__cause__, OverflowError):
            raise


def outcome(call, arguments, folder):
    """What went wrong, or nothing."""
    os.mkdir(folder)
    if (child := os.fork()) == 0:
        try:
            os.chdir(folder)
            os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
            attempt(call, arguments)
        except BaseException:  # noqa: BLE001
            traceback.print_exc(limit=-1)
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with open(os.path.join(folder, "errors")) as errors:
        return errors.read() + (signal.strsignal(-status) if status < 0 else "")


def sweep(folder, wanted=""):
    for name, calls in CASES.items():
        for call in calls if wanted in name else ():
            takes_count = bool(inspect.signature(call).parameters)
            for index, arguments in enumerate([(n,) for n in COUNTS] if takes_count else [()]):
                line = call.__code__.co_firstlineno
                place = os.path.join(folder, f"{line}.{calls.index(call)}.{index}")
                yield f"{name}, line {line} {arguments}", outcome(call, arguments, place)


if __name__ == "__main__":
    json.dump(dict(sweep(*sys.argv[1:])), sys.stdout, indent=1)
