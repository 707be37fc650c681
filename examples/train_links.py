#!/usr/bin/env python3
"""Trains DistMult, ComplEx or TransE to predict links, with the entities in a hostgather table.

    train_links.py                              on a small made-up graph
    train_links.py fb15k-237                    on train, valid and test triples as text, a store
                                                from `hostgather import --edges`, or a Marius directory
    train_links.py --config marius.yaml         as a Marius configuration says
    train_links.py --evaluate                   the saved model, without training
    train_links.py --predict HEAD RELATION      its best tails, by their raw names

A run that was stopped goes on from its last checkpoint when the same command is given again.
With `--table file` the entities may be larger than RAM. Under torchrun, as in
`torchrun --nproc-per-node 2 train_links.py fb15k-237`, the ranks train them together.

It needs torch, tqdm and PyYAML.
"""

import argparse
import contextlib
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from links import checkpoints, data, marius, ranking
from links.model import DECODERS, LinkModel, draw_first_rows
from links.settings import Settings
from shared import launch, ranks

import hostgather as hg
from hostgather.distributed import ShardedTensor
from hostgather.torch import Embedding, optim, shard

FOR_ENTITIES = {
    "adagrad": optim.Adagrad,
    "rowwise-adagrad": optim.RowwiseAdagrad,
    "adam": optim.SparseAdam,
    "sgd": optim.SGD,
}
FOR_RELATIONS = {"adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}


@contextlib.contextmanager
def new_model(task: data.Task, settings: Settings) -> Iterator[LinkModel]:
    """An untrained model. A table in a file lasts only for the run: the checkpoint is what is kept."""
    work, count = settings.model / f"working-table-{ranks.rank()}", task.entities.count
    shutil.rmtree(work, ignore_errors=True)
    try:
        if settings.table == "file":
            work.mkdir(parents=True)
            own_rows = len(range(ranks.rank(), count, ranks.count()))
            own = hg.zeros(
                (own_rows, settings.dimensions), torch.float32, path=work / "entities.npy"
            )
            table = ShardedTensor(own, partition="remainder") if ranks.count() > 1 else own
            entities = Embedding.from_pretrained(table, freeze=False)
        else:
            entities = shard(Embedding(count, settings.dimensions, device="meta"))
        seed_torch(settings, epoch=0)
        draw_first_rows(entities.weight.data, count)
        yield LinkModel(entities, task.relations.count, settings).to(settings.device)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def optimizers_for(model: LinkModel, settings: Settings) -> list[torch.optim.Optimizer]:
    for_entities = FOR_ENTITIES[settings.optimizer]
    for_relations = FOR_RELATIONS[settings.relation_optimizer]
    return [
        for_entities(model.entities.parameters(), lr=settings.learning_rate),
        for_relations([model.relations], lr=settings.relation_learning_rate),
    ]


def seed_torch(settings: Settings, epoch: int) -> None:
    """Seeds each epoch by its number, so that a checkpoint needs no generator state."""
    torch.manual_seed(hash((settings.seed, epoch, ranks.rank())))


def train_epoch(
    model: torch.nn.Module, optimizers: list[Any], task: data.Task, settings: Settings, epoch: int
) -> float:
    """Returns the sum of the batches' losses."""
    loader = hg.Loader(
        {"triples": task.splits["train"]},
        torch.arange(len(task.splits["train"])),
        batch_size=settings.batch_size,
        shuffle=True,
        seed=settings.seed,
        rank=ranks.rank(),
        world_size=ranks.count(),
        device=settings.device,
    )
    loader.set_epoch(epoch)
    seed_torch(settings, epoch)
    total = torch.zeros((), device=settings.device)
    for batch in launch.progress(loader, f"epoch {epoch}", "batch"):
        loss = model(data.as_triples(batch["triples"]))
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        total += loss.detach()
    return ranks.summed(total).item()


def train(model: LinkModel, task: data.Task, settings: Settings) -> None:
    optimizers, done = optimizers_for(model, settings), 0
    run = {"recipe": settings.recipe(), "fingerprint": task.fingerprint()}
    saved = checkpoints.latest(settings.model)
    if saved and (saved["run"] != run or saved["epoch"] > settings.epochs):
        kept = checkpoints.set_aside(settings.model)
        print(f"starting afresh; the model that another run saved is now in {kept}")
    elif saved and not settings.restart:
        model.load_state_dict(saved["model"])
        for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        done = saved["epoch"]
        print(f"resuming after epoch {done}; --restart would start again")
    # Drop the loaded tables, which would keep the old checkpoint's space on disk.
    saved = state = None

    wrapped: torch.nn.Module = model
    if ranks.count() > 1:
        wrapped = torch.nn.parallel.DistributedDataParallel(shard(model))
    triples = len(task.splits["train"])
    for epoch in range(done + 1, settings.epochs + 1):
        started = time.perf_counter()
        loss = train_epoch(wrapped, optimizers, task, settings, epoch)
        took = time.perf_counter() - started
        line = f"epoch {epoch:>3}  loss {loss:.6g}  {took:.2f} s  {triples / took:,.0f} triples/s"
        if is_due(epoch, settings.checkpoint_every) or epoch == settings.epochs:
            state = {
                "run": run,
                "epoch": epoch,
                "data": settings.data and str(settings.data.resolve()),
            }
            state |= {
                "model": model.state_dict(),
                "optimizers": [o.state_dict() for o in optimizers],
            }
            checkpoints.save(state, settings.model)
        if is_due(epoch, settings.validate_every):
            line += (
                f"  valid {ranking.report(model, task, 'valid', settings.evaluation_batch_size)}"
            )
        print(line, flush=True)
    print(f"the model is saved in {settings.model}")


def is_due(epoch: int, every: int) -> bool:
    return every > 0 and epoch % every == 0


def saved_model(saved: dict[str, Any], task: data.Task, settings: Settings) -> LinkModel:
    """The model over the checkpoint's own file, which is read as it is needed."""
    if saved["run"]["fingerprint"] != task.fingerprint():
        raise ValueError(f"the model in {settings.model} was trained on other data")
    entities = Embedding.from_pretrained(saved["model"]["entities.weight"])
    model = LinkModel(entities, task.relations.count, replace(settings, **saved["run"]["recipe"]))
    model.load_state_dict({"relations": saved["model"]["relations"]}, strict=False)
    return model.to(settings.device)


def predict(model: LinkModel, task: data.Task, asked: list[list[str]], count: int) -> None:
    rows = [(task.entities.row_of(head), task.relations.row_of(kind)) for head, kind in asked]
    heads, relations = torch.tensor(rows, device=model.relations.device).T
    all_scores, all_tails = ranking.best_tails(model, heads, relations, count)
    for names, scores, tails in zip(asked, all_scores.tolist(), all_tails.tolist(), strict=True):
        for score, tail in zip(scores, task.entities.names_of(tails), strict=True):
            print(*names, tail, f"{score:.4f}", sep="\t")


def parse_arguments() -> argparse.Namespace:
    parser = launch.parser_for(__doc__, "a folder of triples, a store, or a Marius directory")
    add = parser.add_argument
    add("--model", type=Path, help=f"the folder for checkpoints (default: {Settings.model})")
    add("--restart", action="store_true", default=None, help="replace this run's checkpoint")
    add("--predict", nargs=2, action="append", metavar=("HEAD", "RELATION"), help="may be repeated")
    add("--top", type=int, default=10, help="how many tails to predict (default: 10)")
    add("--table", choices=["memory", "file"], help="where the entities live (default: memory)")
    add("--decoder", type=str.lower, choices=DECODERS, help=f"default: {Settings.decoder}")
    add("--optimizer", choices=FOR_ENTITIES, help=f"the entities' (default: {Settings.optimizer})")
    launch.add_numbers(
        parser, Settings, ["dimensions", "epochs", "batch_size", "chunks", "negatives"]
    )
    launch.add_numbers(parser, Settings, ["learning_rate", "relation_learning_rate", "seed"])
    launch.add_numbers(parser, Settings, ["checkpoint_every", "validate_every"])
    arguments = launch.parse(parser)
    if arguments.top < 1:
        parser.error("--top must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    configuration = marius.Configuration(arguments.config) if arguments.config else None
    settings = launch.override(configuration.settings() if configuration else Settings(), arguments)
    settings.check()
    with ranks.joined(settings.device) as settings.device, contextlib.ExitStack() as stack:
        saved = None
        if arguments.evaluate or arguments.predict:
            if not (saved := checkpoints.latest(settings.model)):
                raise ValueError(f"{settings.model} has no model")
            settings.data = settings.data or (saved["data"] and Path(saved["data"]))
        task = data.load(settings.data) if settings.data else data.make_up()
        print(f"{settings.data or 'a made-up graph'}: {task}; on {settings.device}")
        launch.name_not_honoured(
            configuration.not_honoured(task, settings) if configuration else []
        )

        if saved:
            model = saved_model(saved, task, settings)
        else:
            model = stack.enter_context(new_model(task, settings))
            print(f"ranks: {ranks.count()}, entities: in {settings.table}")
            train(model, task, settings)
        if arguments.predict:
            predict(model, task, arguments.predict, arguments.top)
        if arguments.evaluate or not arguments.predict:
            print("test", ranking.report(model, task, "test", settings.evaluation_batch_size))


if __name__ == "__main__":
    launch.run(main)
