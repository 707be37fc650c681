"""Our loaders beside PyG's own on pyg-lib. With every edge taken, both must give the same batches."""

import pytest
import torch
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData

import hostgather.pyg

RATES, RATED = ("user", "rates", "film"), ("film", "rev_rates", "user")
KNOWS = ("user", "knows", "user")
RANDOM = torch.Generator().manual_seed(0)


def edges(sources, targets, count):
    """Without repeats, since PyG gives a merged edge the id of any of its copies."""
    pairs = torch.randperm(sources * targets, generator=RANDOM)[:count]
    return torch.stack([pairs // targets, pairs % targets])


def features(rows):
    return {
        "x": torch.rand(rows, 2, generator=RANDOM),
        "time": torch.randperm(rows, generator=RANDOM),
    }


def edge_features(edge_index):
    count = edge_index.shape[1]
    times = torch.randperm(count, generator=RANDOM)
    return {"edge_index": edge_index, "edge_attr": torch.arange(count) / 2, "edge_time": times}


PLAIN = Data(**features(40), **edge_features(edges(40, 40, 90)), scale=torch.tensor(2.0))
TYPED = HeteroData({"user": features(40), "film": features(15), "studio": features(3)})
TYPED[RATES].update(edge_features(edges(40, 15, 70)))
TYPED[RATED].update(edge_features(TYPED[RATES].edge_index.flip(0)))
TYPED[KNOWS].update(edge_features(edges(40, 40, 50)))
TIMES = torch.randint(60, (20,), generator=RANDOM)
MODES = [
    {},
    {"disjoint": True},
    {"subgraph_type": "bidirectional"},
    {"time_attr": "time"},
    {"time_attr": "edge_time"},
    {"time_attr": "edge_time", "temporal_strategy": "last", "num_neighbors": [2, 1]},
]


def described(batch, is_merged):
    """Each store's attributes, with nodes and edges in an order that does not depend on the sampler."""
    found = {}
    for store in batch.stores:
        for key, value in store.items():
            if isinstance(value, torch.Tensor):
                value = value.dtype, value.shape, value.tolist()
                if key in ("x", "time", "n_id", "batch", "edge_attr", "edge_time", "e_id"):
                    value = *value[:2], None if is_merged and key[0] == "e" else sorted(value[2])
            found[store._key, key] = value
        if "edge_index" in store:
            ends = [batch[end] for end in store._key[::2]] if store._key else [batch] * 2
            pairs = [end.n_id[at].tolist() for end, at in zip(ends, store.edge_index, strict=True)]
            found[store._key, "edge_index"] = sorted(zip(*pairs, strict=True))
    return found


def check(name, data, mode, **options):
    options = {"num_neighbors": [-1, -1], "batch_size": 7} | options | mode
    loaders = (getattr(module, name)(data, **options) for module in (hostgather.pyg, pyg))
    for ours, theirs in zip(*loaders, strict=True):
        assert type(ours) is type(theirs)
        assert described(ours, "subgraph_type" in mode) == described(
            theirs, "subgraph_type" in mode
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("nodes", [torch.arange(39, 19, -1), torch.arange(40) % 2 == 0])
def test_nodes_as_seeds(mode, nodes):
    times = TIMES if "time_attr" in mode else None
    check("NeighborLoader", PLAIN, mode, input_nodes=nodes, input_time=times)
    check("NeighborLoader", TYPED, mode, input_nodes=("user", nodes), input_time=times)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "negatives", [None, {"mode": "binary", "amount": 2}, {"mode": "triplet", "amount": 2}]
)
@pytest.mark.parametrize("kind", [None, RATES, KNOWS])
def test_links_as_seeds(mode, negatives, kind):
    data, store = (TYPED, TYPED[kind]) if kind else (PLAIN, PLAIN)
    options = {"edge_label_time": TIMES} if "time_attr" in mode else {}
    if negatives is None or negatives["mode"] == "binary":
        options["edge_label"] = torch.arange(20) % 3
    if negatives is not None:
        # All the weight is on the earliest node, so that both sides draw the same negatives.
        ends = [data[end] for end in kind[::2]] if kind else [data] * 2
        source, target = ((end.time == 0).float() for end in ends)
        options["neg_sampling"] = negatives | {"src_weight": source, "dst_weight": target}
    links = store.edge_index[:, :20]
    check(
        "LinkNeighborLoader",
        data,
        mode,
        edge_label_index=(kind, links) if kind else links,
        **options,
    )
