"""Trains a link predictor on a knowledge graph, with an edge type for each of its relations.

    python examples/train_relations.py fb15k-237

The folder holds train.txt and valid.txt, which may be gzipped: a head, a relation and a tail on each
line, with tabs between. The entities' embeddings are a hostgather table, trained in place. One layer
mixes in each entity's sampled neighbours, relation by relation, and DistMult scores the links.
"""

import argparse
import gzip
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import HeteroData

import hostgather as hg
from hostgather.pyg import LinkNeighborLoader, NeighborLoader

# The type of the links to train on, which are of every relation together.
LINKS = ("entity", "any relation", "entity")


def read_triples(folder: Path, split: str) -> Any:
    path = folder / f"{split}.txt"
    data = (
        path.read_bytes()
        if path.exists()
        else gzip.decompress(path.with_suffix(".txt.gz").read_bytes())
    )
    return np.array([line.split("\t") for line in data.decode().splitlines() if line])


def typed_graph(triples: torch.Tensor, entities: int, relations: int) -> HeteroData:
    data = HeteroData(entity={"num_nodes": entities})
    for relation in range(relations):
        edge_index = triples[triples[:, 1] == relation][:, ::2].T
        data["entity", str(relation), "entity"].edge_index = edge_index
        data["entity", f"rev_{relation}", "entity"].edge_index = edge_index.flip(0)
    return data


class Model(torch.nn.Module):
    def __init__(self, relations: int, width: int) -> None:
        super().__init__()
        self.gates = torch.nn.Parameter(torch.ones(2 * relations, width))
        self.relations = torch.nn.Parameter(torch.randn(relations, width) / 2)

    def forward(self, x: torch.Tensor, batch: HeteroData) -> torch.Tensor:
        """Adds to each row the mean of its neighbours, each scaled by its edge type's gate."""
        parts = [batch[kind].edge_index for kind in batch.edge_types if kind != LINKS]
        counts = torch.tensor([part.shape[1] for part in parts], device=x.device)
        sources, targets = torch.cat(parts, dim=1)
        messages = x.index_select(0, sources) * self.gates.repeat_interleave(counts, dim=0)
        degrees = targets.bincount(minlength=len(x)).clamp(min=1)
        mean: torch.Tensor = torch.zeros_like(x).index_add(0, targets, messages) / degrees[:, None]
        return x + mean


@torch.no_grad()
def evaluate(model: Model, table: hg.UnifiedTensor, loader: Any, triples: Any, known: Any) -> str:
    """Ranks each true tail among all entities, bar the other tails that are known to be true."""
    parts = [model(table[b["entity"].n_id], b)[: b["entity"].batch_size] for b in loader]
    entities, ranks = torch.cat(parts), []
    for part in triples.split(1024):
        scores = (entities[part[:, 0]] * model.relations[part[:, 1]]) @ entities.T
        true = scores[torch.arange(len(part)), part[:, 2]]
        for row, (head, relation, _) in zip(scores, part.tolist(), strict=True):
            row[known[head, relation]] = -torch.inf
        ranks.append(1 + (scores >= true[:, None]).sum(1))
    rank = torch.cat(ranks).float()
    return f"MRR {(1 / rank).mean():.3f}, hits@10 {(rank <= 10).float().mean():.3f}"


def main(folder: Path, epochs: int, width: int, batch_size: int, device: str) -> None:
    torch.manual_seed(0)
    names = [read_triples(folder, split) for split in ("train", "valid")]
    entities = hg.IdMap.from_values(np.concatenate(names)[:, ::2].ravel())
    relations = hg.IdMap.from_values(np.concatenate(names)[:, 1])
    maps = (entities, relations, entities)
    train, valid = (
        torch.tensor(np.stack([m.to_rows(ids) for m, ids in zip(maps, split.T, strict=True)], 1))
        for split in names
    )
    known = defaultdict(list)
    for head, relation, tail in torch.cat([train, valid]).tolist():
        known[head, relation].append(tail)

    data = typed_graph(train, len(entities), len(relations))
    links = LinkNeighborLoader(
        data,
        [1],
        (LINKS, train[:, ::2].T),
        neg_sampling={"mode": "triplet", "amount": 1},
        exclude="links_and_reverses",
        batch_size=batch_size,
        shuffle=True,
        device=device,
    )
    nodes = NeighborLoader(data, [1], "entity", batch_size=4096, device=device)
    table = hg.UnifiedTensor(torch.randn(len(entities), width) / 10, device, copy=True)
    model, relation_of = Model(len(relations), width).to(device), train[:, 1].to(device)
    dense, sparse = (
        torch.optim.Adam(model.parameters(), 0.03),
        hg.Optimizer(table, "adagrad", lr=0.2),
    )
    print(f"{len(entities):,} entities, {len(data.edge_types)} edge types, {len(train):,} links")
    print(f"untrained: {evaluate(model, table, nodes, valid, known)}")

    for epoch in range(epochs):
        started, losses = time.perf_counter(), []
        for batch in links:
            # The table changes at every step, so rows that were gathered ahead would be of no use.
            seeds = batch["entity"]
            rows = table[seeds.n_id].requires_grad_()
            x = model(rows, batch)
            queries = x[seeds.src_index] * model.relations[relation_of[batch[LINKS].input_id]]
            # Every link is scored against its own tail, and against negatives that the batch shares.
            right = (queries * x[seeds.dst_pos_index]).sum(1, keepdim=True)
            scores = torch.cat([right, queries @ x[seeds.dst_neg_index[:512]].T], dim=1)
            loss = -scores.log_softmax(1)[:, 0].mean()
            dense.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            dense.step()
            sparse.step(seeds.n_id, rows.grad)
            losses.append(loss.item())
        seconds, result = time.perf_counter() - started, evaluate(model, table, nodes, valid, known)
        print(
            f"epoch {epoch + 1}: loss {np.mean(losses):.3f} in {seconds:.0f} s, {result}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    main(**vars(parser.parse_args()))
