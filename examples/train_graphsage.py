#!/usr/bin/env python3
"""Trains GraphSAGE to classify nodes, with the features in host memory.

    train_graphsage.py                              on a small made-up graph
    train_graphsage.py cora.npz                     or a store, or a Marius or OGB directory
    train_graphsage.py --config marius.yaml         as a Marius configuration says
    train_graphsage.py cora.npz --evaluate          the saved model, without training
    train_graphsage.py cora.npz --predict out.npy   its class for every node

Under torchrun, as in `torchrun --nproc-per-node 2 train_graphsage.py cora.npz`, each rank takes a
share of the seeds. Add `--residency shared` for one copy of the features on each host, or
`--sharded` for a part of them on each rank. All ranks must see the model's file.

It needs torch, tqdm and PyYAML.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from graphsage import data, marius
from graphsage.model import GraphSage
from graphsage.settings import Layer, Settings
from shared import launch, ranks

import hostgather as hg

OPTIMIZERS = {"adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}


class Run:
    def __init__(self, task: data.Task, settings: Settings, check_rows: bool) -> None:
        self.task, self.settings = task, settings
        self.tables = {"y": hg.UnifiedTensor(task.labels)}
        if isinstance(task.features, hg.UnifiedTensor):
            self.tables["x"] = task.features
        self.plain = torch.from_numpy(task.read_all_features()) if check_rows else None
        self.batches_checked = 0
        self.waited = 0.0

    def loader(self, seeds: torch.Tensor, training: bool) -> hg.Loader:
        settings = self.settings
        fanouts, batch_size, prefetch = settings.fanouts, settings.batch_size, settings.prefetch
        if not training:
            fanouts = settings.evaluation_fanouts or fanouts
            batch_size = settings.evaluation_batch_size or batch_size
            prefetch = (
                prefetch if settings.evaluation_prefetch is None else settings.evaluation_prefetch
            )
        return hg.Loader(
            self.tables,
            seeds,
            batch_size=batch_size,
            sampler=hg.NeighborSampler(self.task.graph, fanouts, method=settings.method),
            shuffle=training,
            seed=settings.seed,
            rank=ranks.rank(),
            world_size=ranks.count(),
            device=settings.device,
            prefetch=prefetch,
        )

    def batches(self, loader: hg.Loader, label: str) -> Iterator[tuple[torch.Tensor, hg.Batch]]:
        """Features and their batches, with a progress bar, and with the wait for each added up."""
        asked = time.perf_counter()
        for batch in launch.progress(loader, label, "batch"):
            # Gathering from shards is a collective, which the loader's threads cannot join.
            x = batch["x"] if "x" in batch else self.task.features[batch.ids]
            self.waited += time.perf_counter() - asked
            if self.plain is not None:
                rows, expected = x.cpu(), self.plain[batch.ids.cpu()]
                if not torch.equal(rows.view(torch.uint8), expected.view(torch.uint8)):
                    raise RuntimeError("a batch's rows differ from plain indexing")
                self.batches_checked += 1
            yield x, batch
            asked = time.perf_counter()

    def train(self, model: GraphSage) -> None:
        """Saves the model whenever its validation accuracy is the best so far."""
        settings, seeds = self.settings, self.task.splits["train"]
        optimizer = OPTIMIZERS[settings.optimizer](
            model.parameters(), lr=settings.learning_rate, weight_decay=settings.weight_decay
        )
        loader, best = self.loader(seeds, training=True), -1.0
        for epoch in range(1, settings.epochs + 1):
            model.train()
            started, self.waited, nodes = time.perf_counter(), 0.0, 0
            total = torch.zeros((), device=settings.device)
            for x, batch in self.batches(loader, f"epoch {epoch}"):
                labels = batch["y"][: batch.batch_size]
                losses = torch.nn.functional.cross_entropy(
                    model(x, batch), labels, reduction="none"
                )
                optimizer.zero_grad()
                seeds_in_step = ranks.summed(total.new_full((), batch.batch_size))
                divisor = 1 if settings.reduction == "sum" else seeds_in_step
                torch.autograd.backward(losses.sum() / divisor)
                for parameter in model.parameters():
                    assert parameter.grad is not None
                    ranks.summed(parameter.grad)
                optimizer.step()
                total += losses.detach().sum()
                nodes += len(batch.ids)
            loss = ranks.summed(total).item() / len(seeds)
            nodes = int(ranks.summed(torch.tensor(nodes, device=settings.device)))
            took, waited = time.perf_counter() - started, self.waited

            accuracy = self.accuracy(model, "valid")
            print(
                f"epoch {epoch:>3}  loss {loss:.4f}  {len(seeds) / took:>9,.0f} seeds/s  "
                f"{nodes / took:>11,.0f} nodes/s  waiting for features {waited / took:>4.0%}  "
                f"validation {accuracy:.1%}",
                flush=True,
            )
            if accuracy > best and ranks.rank() == 0:
                if best < 0:
                    set_aside(settings.model)
                best = accuracy
                model.save(settings.model, settings.evaluation_fanouts or settings.fanouts)
        ranks.wait_for_all()

    def predict(self, model: GraphSage, nodes: torch.Tensor, label: str) -> torch.Tensor:
        model.eval()
        classes = torch.zeros(len(nodes), dtype=torch.int64, device=self.settings.device)
        with torch.no_grad():
            for x, batch in self.batches(self.loader(nodes, training=False), label):
                classes[batch.input_ids] = model(x, batch).argmax(1)
        return ranks.summed(classes).cpu()

    def accuracy(self, model: GraphSage, split: str) -> float:
        nodes = self.task.splits[split]
        return (self.predict(model, nodes, split) == self.task.labels[nodes]).float().mean().item()


def set_aside(model: Path) -> None:
    """Gives an earlier run's model the first free name of graphsage.1.pt, graphsage.2.pt and so on."""
    if model.is_file():
        names = (model.with_stem(f"{model.stem}.{number}") for number in itertools.count(1))
        kept = model.rename(next(name for name in names if not name.exists()))
        print(f"kept the earlier model as {kept}")


def parse_arguments() -> argparse.Namespace:
    parser = launch.parser_for(__doc__, "a store, a Marius or OGB directory, or an .npz")
    add = parser.add_argument
    add("--model", type=Path, help=f"where the model is saved (default: {Settings.model})")
    add("--predict", type=Path, metavar="OUT.npy", help="write the saved model's predictions")
    place = parser.add_mutually_exclusive_group().add_argument
    place(
        "--residency",
        choices=["auto", "map", "load", "shared", "disk"],
        help="where the features live",
    )
    place("--sharded", action="store_true", default=None, help="spread the features over the ranks")
    add("--fanouts", type=int, nargs="+", help="one for each layer; -1 for all (default: 15 10)")
    add(
        "--method", choices=["uniform", "labor"], help="labor fetches fewer rows (default: uniform)"
    )
    add("--hidden", type=int, help="the width of the hidden layers (default: 64)")
    launch.add_numbers(parser, Settings, ["epochs", "batch_size", "prefetch", "seed"])
    launch.add_numbers(parser, Settings, ["learning_rate", "weight_decay", "dropout"])
    add("--directed", action="store_true", help="do not add reverse edges to a one-way graph")
    add("--check-rows", action="store_true", help="compare every batch with plain torch indexing")
    return launch.parse(parser)


def override(configured: Settings, arguments: argparse.Namespace) -> Settings:
    settings: Settings = launch.override(configured, arguments)
    if arguments.hidden is not None or (arguments.fanouts and not arguments.config):
        hidden = Layer(64 if arguments.hidden is None else arguments.hidden, "relu")
        settings.layers = [hidden] * (len(settings.fanouts) - 1) + [Layer(None)]
    for fanouts in (settings.fanouts, settings.evaluation_fanouts or settings.fanouts):
        if len(fanouts) != len(settings.layers):
            raise ValueError(f"{len(settings.layers)} layers need as many fan-outs, not {fanouts}")
    widths = [layer.width for layer in settings.layers if layer.width is not None]
    if min([settings.epochs, *widths]) < 1:
        raise ValueError("the number of epochs and the width of each layer must be at least 1")
    return settings


def main() -> None:
    arguments = parse_arguments()
    configuration = marius.Configuration(arguments.config) if arguments.config else None
    settings = override(configuration.settings() if configuration else Settings(), arguments)
    with ranks.joined(settings.device) as settings.device:
        carry_out(arguments, configuration, settings)


def carry_out(
    arguments: argparse.Namespace, configuration: marius.Configuration | None, settings: Settings
) -> None:
    if settings.sharded and not (settings.data and torch.distributed.is_initialized()):
        raise ValueError("--sharded needs a data set, and torchrun to start the ranks")
    if settings.data:
        task = data.load(settings.data, settings, arguments.directed)
    else:
        task = data.make_up(settings.device)
    print(f"{settings.data or 'a made-up graph'}: {task}; on {settings.device}")
    place = (
        task.features.info()["backing"]
        if isinstance(task.features, hg.UnifiedTensor)
        else "sharded"
    )
    print(f"ranks: {ranks.count()}, features: {place}")
    launch.name_not_honoured(configuration.not_honoured(task) if configuration else [])

    run, width = Run(task, settings, arguments.check_rows), task.features.shape[1]
    if not (arguments.evaluate or arguments.predict):
        if (settings.layers[-1].width or task.classes) < task.classes:
            raise ValueError(f"the last layer is too narrow for {task.classes} classes")
        torch.manual_seed(settings.seed)
        run.train(
            GraphSage(width, task.classes, settings.layers, settings.dropout).to(settings.device)
        )
        print(f"saved the best epoch's model as {settings.model}")

    model, settings.evaluation_fanouts = GraphSage.load(settings.model)
    if model.features != width:
        raise ValueError(f"{settings.model} takes {model.features} features, not {width}")
    model.to(settings.device)
    if arguments.predict:
        classes = run.predict(model, torch.arange(len(task.features)), "all")
        if ranks.rank() == 0:
            with arguments.predict.open("wb") as file:
                np.save(file, classes.numpy())
        print(f"wrote a class for each of {len(task.features):,} nodes to {arguments.predict}")
    if arguments.evaluate or not arguments.predict:
        print(f"validation accuracy {run.accuracy(model, 'valid'):.1%}")
        print(f"test accuracy {run.accuracy(model, 'test'):.1%}")
    if arguments.check_rows:
        print(f"the rows of all {run.batches_checked} batches equal plain indexing bit for bit")


if __name__ == "__main__":
    launch.run(main)
