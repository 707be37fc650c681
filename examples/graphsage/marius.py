"""A Marius configuration for node classification."""

from pathlib import Path

from shared.marius import Reader

from .data import Task
from .settings import Layer, Settings

ENCODER = "model.encoder"


class Configuration(Reader):
    def settings(self) -> Settings:
        """What the file asks for. Where it is silent, Marius's defaults apply."""
        self._demand_task("node_classification")
        self._choose("model.decoder.type", ["node"])
        self._choose("model.loss.type", ["cross_entropy", "softmax_ce"])
        self._choose("storage.edges.type", ["host_memory"])
        self._choose("storage.nodes.type", ["host_memory"])
        places = ["host_memory", "device_memory", "partition_buffer"]
        self.left.setdefault("storage.features.type", "DEVICE_MEMORY")
        place = self._choose("storage.features.type", places)
        fanouts, optimizer = self._fanouts("train"), "model.dense_optimizer"
        return Settings(
            data=self._data(),
            model=Path(self._take("storage.model_dir", ".")) / Settings.model,
            device=self._device(),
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
        return self._left_over(facts)

    def _items(self, key: str, inside: str = "") -> list[str]:
        """The dotted paths of a list's items. An item is recognised by its `type` setting."""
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
