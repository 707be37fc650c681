"""Takes a made-up graph to trained batches, with a quarter of its edges' size in private memory.

    capped_graph.py CAP_MIB text|table

It works in the current folder. The cap is on top of what Python and torch take when idle.
"""

import resource
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

import hostgather as hg

CAP, FROM_TEXT = int(sys.argv[1]) << 20, sys.argv[2] == "text"
# A saved edge takes 8 bytes, and each listed one is saved both ways.
LISTED = 4 * CAP // 16
NODES, PARTS = LISTED // 100 * 2, 16
RANDOM = np.random.default_rng(0)


def some_edges():
    """They join nodes of one class, odd or even, and a fifth of them end at two hubs."""
    ends = RANDOM.integers(NODES // 2, size=(LISTED // PARTS, 2)) * 2
    ends[: len(ends) // 5, 1] = 0
    return ends + RANDOM.integers(2, size=(len(ends), 1))


def step(x, edge_index, labels):
    """A node's own feature is mostly noise, so its class shows only in its neighbours'."""
    sums = torch.zeros_like(x).index_add_(0, edge_index[1], x[edge_index[0]])
    scores = model(sums[: len(labels)])
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(scores, labels).backward()
    optimizer.step()
    return (scores.argmax(1) == labels).float().mean().item()


store, classes = hg.FeatureStore.create("store"), np.arange(NODES) % 2
features = (2 * classes - 1 + RANDOM.normal(0, 2, NODES)).astype("f4")[:, None]
store.update(x=hg.UnifiedTensor(features).with_id_map(hg.IdMap(np.arange(NODES))), y=classes)
if FROM_TEXT:
    with open("edge.csv", "wb") as file:
        for _ in range(PARTS):
            part = pa.table(dict(zip("ab", some_edges().T, strict=True)))
            pyarrow.csv.write_csv(part, file, pyarrow.csv.WriteOptions(include_header=False))
else:
    store["edge"] = np.concatenate([some_edges().astype("i4") for _ in range(PARTS)])
model = torch.nn.Linear(1, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
step(torch.zeros(2, 1), torch.zeros(2, 1, dtype=int), torch.zeros(1, dtype=int))

idle = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (idle + CAP, idle + CAP))
if FROM_TEXT:
    store.import_edges("edge.csv", nodes="x")
store.import_graph("graph", "edge", num_nodes=NODES, undirected=True, memory_bytes=CAP // 4)
graph = hg.Graph.load(store, "graph")
assert 8 * graph.num_edges >= 4 * CAP
sampler = hg.NeighborSampler(graph, [20])
loader = hg.Loader(store, torch.arange(256 * 50), names=["x", "y"], batch_size=256, sampler=sampler)
for batch in loader:
    accuracy = step(batch["x"], batch.edge_index, batch["y"][: batch.batch_size])
print(f"{graph.num_edges:,} edges under {CAP >> 20} MiB: accuracy {accuracy:.2f}")
assert accuracy > 0.85
