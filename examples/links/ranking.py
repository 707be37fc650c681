"""Scoring queries against all entities, which are read a piece at a time."""

from collections.abc import Iterator

import torch
from shared import launch, ranks

from .data import Task, pieces_of
from .model import LinkModel

PIECE_ROWS = 2048


def entity_pieces(model: LinkModel, label: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The ids and the rows of each piece."""
    count, device = model.entities.num_embeddings, model.relations.device
    for start in launch.progress(range(0, count, PIECE_ROWS), label, "piece"):
        ids = torch.arange(start, min(start + PIECE_ROWS, count), device=device)
        yield ids, model.entities(ids)


def questions(model: LinkModel, triples: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two questions for each triple, as keys that encode one end and the relation, and answers."""
    heads, relations, tails = triples.to(model.relations.device).T
    keys = torch.cat([heads, tails]) * len(model.relations) + model.both_ways(relations)
    return keys, torch.cat([tails, heads])


def known_answers(model: LinkModel, task: Task, keys: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Every true answer to the sorted `keys`: the places of their keys, and the answers."""
    found = []
    for triples in (piece for split in task.splits.values() for piece in pieces_of(split)):
        asked, answers = questions(model, triples)
        found.append(
            torch.stack([torch.searchsorted(keys, asked), answers])[:, torch.isin(asked, keys)]
        )
    return torch.cat(found, 1).unbind()


@torch.no_grad()
def filtered_ranks(model: LinkModel, task: Task, split: str, batch_size: int) -> torch.Tensor:
    """Each true head's and tail's rank among all entities but the other true ones. Ties lose."""
    triples = torch.cat(list(pieces_of(task.splits[split])))[ranks.rank() :: ranks.count()]
    keys, answers = questions(model, triples)
    # Many triples ask the same question, which is scored once.
    keys, order = keys.sort()
    keys, places = torch.unique_consecutive(keys, return_inverse=True)
    kinds = len(model.relations)
    queries = model.queries(model.entities(keys // kinds), keys % kinds)
    true = model.score_pairs(queries[places], model.entities(answers[order]))
    known_places, known = known_answers(model, task, keys)

    result = torch.ones_like(places)
    for ids, rows in entity_pieces(model, split):
        inside = (known >= ids[0]) & (known <= ids[-1])
        true_places, true_columns = known_places[inside], known[inside] - ids[0]
        for start in range(0, len(places), batch_size):
            batch = slice(start, start + batch_size)
            first, last = places[batch][[0, -1]].tolist()
            scores = model.score_all(queries[first : last + 1], rows)
            hidden = (true_places >= first) & (true_places <= last)
            scores[true_places[hidden] - first, true_columns[hidden]] = -torch.inf
            # Count the worse scores and not the better ones, so that a NaN ranks last.
            worse = scores[places[batch] - first] < true[batch, None]
            result[batch] += len(ids) - worse.sum(1, dtype=torch.int32)
    return result


def report(model: LinkModel, task: Task, split: str, batch_size: int) -> str:
    found = filtered_ranks(model, task, split, batch_size)[:, None]
    measures = torch.cat([1 / found.double(), *(found <= k for k in (1, 3, 10))], 1)
    means = ranks.summed(measures.sum(0)) / (2 * len(task.splits[split]))
    return "MRR {:.4f}  Hits@1 {:.4f}  Hits@3 {:.4f}  Hits@10 {:.4f}".format(*means.tolist())


@torch.no_grad()
def best_tails(
    model: LinkModel, heads: torch.Tensor, relations: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The highest scores for each head and relation, and their entities."""
    queries = model.queries(model.entities(heads), relations)
    scores, tails = queries[:, :0], heads.new_empty(len(heads), 0)
    for ids, rows in entity_pieces(model, "predicting"):
        scores = torch.cat([scores, model.score_all(queries, rows)], 1)
        scores, kept = scores.topk(min(count, scores.shape[1]))
        tails = torch.cat([tails, ids.expand(len(heads), -1)], 1).gather(1, kept)
    return scores, tails
