"""Reading a Marius configuration.

Each setting that is honoured is struck off a list, so whatever is left can be named.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml

from .data import Task
from .settings import Layer, Settings

T = TypeVar("T")

DTYPES = {"int": "int32", "long": "int64", "float": "float32", "double": "float64"}
ENCODER = "model.encoder"


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flatten(item, f"{path}.{key}" if path else str(key))


class Configuration:
    def __init__(self, path: Path) -> None:
        try:
            document = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not YAML: {error}") from error
        if not isinstance(document, dict) or "model" not in document:
            raise ValueError(f"{path} is not a Marius configuration: it has no model")
        self.given = dict(flatten(document))
        self.left = dict(self.given)

    def settings(self) -> Settings:
        """What the file asks for. Where it is silent, Marius's defaults apply."""
        if not self._choose("model.learning_task", ["node_classification"]):
            raise ValueError("model.learning_task must be NODE_CLASSIFICATION")
        self._choose("model.decoder.type", ["node"])
        self._choose("model.loss.type", ["cross_entropy", "softmax_ce"])
        self._choose("storage.edges.type", ["host_memory"])
        self._choose("storage.nodes.type", ["host_memory"])
        device = self._choose("storage.device_type", ["cpu", "cuda"]) or "cpu"
        if device == "cuda":
            device += f":{self._take('storage.device_ids.0', 0)}"
        places = ["host_memory", "device_memory", "partition_buffer"]
        self.left.setdefault("storage.features.type", "DEVICE_MEMORY")
        place = self._choose("storage.features.type", places)
        data = self._take("storage.dataset.dataset_dir", "")
        fanouts, optimizer = self._fanouts("train"), "model.dense_optimizer"
        return Settings(
            data=Path(data) if data else None,
            model=Path(self._take("storage.model_dir", ".")) / Settings.model,
            device=device,
            residency="disk" if place == "partition_buffer" else "load" if place else "auto",
            cache_all=place == "device_memory",
            layers=self._layers(),
            dropout=0.0,
            fanouts=fanouts,
            evaluation_fanouts=self._fanouts("eval") or None,
            epochs=self._take("training.num_epochs", 10),
            batch_size=self._take("training.batch_size", 1000),
            evaluation_batch_size=self._take("evaluation.batch_size", 1000),
            prefetch=self._prefetch("training"),
            evaluation_prefetch=self._prefetch("evaluation"),
            optimizer=self._choose(f"{optimizer}.type", ["adam", "adagrad", "sgd"]) or "adagrad",
            learning_rate=self._take(f"{optimizer}.options.learning_rate", 0.1),
            weight_decay=self._take(f"{optimizer}.options.weight_decay", 0.0),
            reduction=self._choose("model.loss.options.reduction", ["sum", "mean"]) or "sum",
            seed=self._take("model.random_seed", 0),
        )

    def not_honoured(self, task: Task) -> list[str]:
        """The settings that a run on `task` does not follow, or that its data contradicts."""
        width = task.features.shape[1]
        facts = {
            "storage.dataset.num_nodes": task.graph.num_nodes,
            "storage.dataset.num_edges": task.graph.num_edges // (1 + task.added_reverse_edges),
            "storage.dataset.node_feature_dim": width,
            "storage.dataset.num_classes": task.classes,
            "storage.edges.options.dtype": task.edge_dtype,
            "storage.features.options.dtype": str(task.features.dtype),
            f"{ENCODER}.layers.0.0.output_dim": width,
        }
        facts |= {f"storage.dataset.num_{name}": len(ids) for name, ids in task.splits.items()}
        for stage in self._convolutions():
            facts[f"{stage}.input_dim"] = width
            width = self.given.get(f"{stage}.output_dim", task.classes)
        return [
            f"{key}: {value}" + (f" (it is {facts[key]})" if key in facts else "")
            for key, value in self.left.items()
            if key not in facts or facts[key] != DTYPES.get(str(value).lower(), value)
        ]

    def _take(self, key: str, default: T) -> T:
        """The value of `key`, which must have the type of `default`."""
        value = self.left.pop(key, default)
        try:
            # YAML reads 1e-3 as text.
            value = float(value) if isinstance(default, float) else value
        except (TypeError, ValueError):
            value = str(value)
        if isinstance(value, type(default)):
            return value
        raise ValueError(f"{key} must be {type(default).__name__}, not {value!r}")

    def _choose(self, key: str, honoured: list[str]) -> str | None:
        """The value of `key` in lower case, if it is one of those that can be honoured."""
        value = str(self.left.get(key, "")).lower()
        if value not in honoured:
            return None
        del self.left[key]
        return value

    def _items(self, key: str, inside: str = "") -> list[str]:
        """The paths of a list's items, each of which has a type."""
        paths: list[str] = []
        while f"{key}.{len(paths)}{inside}.type" in self.given:
            paths.append(f"{key}.{len(paths)}{inside}")
        return paths

    def _convolutions(self) -> list[str]:
        stages = self._items(f"{ENCODER}.layers", inside=".0")
        return [stage for stage in stages if str(self.given[f"{stage}.type"]).lower() == "gnn"]

    def _layers(self) -> list[Layer]:
        self._choose(f"{ENCODER}.layers.0.0.type", ["feature"])
        layers = []
        for stage in self._convolutions():
            self._choose(f"{stage}.type", ["gnn"])
            self._choose(f"{stage}.options.type", ["graph_sage"])
            self._choose(f"{stage}.options.aggregator", ["mean"])
            activation = self._choose(f"{stage}.activation", ["none", "relu", "sigmoid"]) or "none"
            width, bias = self._take(f"{stage}.output_dim", 0), self._take(f"{stage}.bias", False)
            layers.append(Layer(width or None, activation, bias))
        if not layers:
            raise ValueError(f"{ENCODER}.layers has no layer of type GNN")
        return layers

    def _fanouts(self, phase: str) -> list[int]:
        return [
            self._take(f"{hop}.options.max_neighbors", 10)
            if self._choose(f"{hop}.type", ["uniform", "all"]) == "uniform"
            else -1
            for hop in self._items(f"{ENCODER}.{phase}_neighbor_sampling")
        ]

    def _prefetch(self, phase: str) -> int:
        in_turn = self._take(f"{phase}.pipeline.sync", True)
        return 0 if in_turn else self._take(f"{phase}.pipeline.staleness_bound", Settings.prefetch)
