"""GraphSAGE with the mean aggregator, in plain torch."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

import hostgather as hg

from .settings import Layer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
}


class Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.own = nn.Linear(inputs, outputs, bias=bias)
        self.neighbours = nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor, edge_index: Tensor, targets: int) -> Tensor:
        """New features for the first `targets` nodes."""
        source, target = edge_index
        degree = x.new_zeros(targets).index_add_(0, target, x.new_ones(len(target)))

        def mean(rows: Tensor) -> Tensor:
            sums = rows.new_zeros(targets, rows.shape[1])
            return sums.index_add_(0, target, rows[source]) / degree.clamp(min=1)[:, None]

        # Averaging and the linear layer commute, so average whichever rows are narrower.
        narrows = self.neighbours.out_features < self.neighbours.in_features
        gathered: Tensor = mean(self.neighbours(x)) if narrows else self.neighbours(mean(x))
        return gathered.add(self.own(x[:targets]))


class GraphSage(nn.Module):
    def __init__(self, features: int, classes: int, layers: list[Layer], dropout: float) -> None:
        super().__init__()
        self.features, self.classes, self.layers = features, classes, layers
        widths = [features] + [layer.width or classes for layer in layers]
        self.convolutions = nn.ModuleList(
            Convolution(widths[at], widths[at + 1], layer.bias) for at, layer in enumerate(layers)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, batch: hg.Batch) -> Tensor:
        """A score for each class, for each of the batch's seeds."""
        x = x.float()
        for at, (layer, convolve) in enumerate(zip(self.layers, self.convolutions, strict=True)):
            # A batch is in order of hop, and each layer needs one hop fewer than the last.
            hops = len(self.layers) - at
            edges, targets = (
                sum(batch.num_sampled_edges[:hops]),
                sum(batch.num_sampled_nodes[:hops]),
            )
            x = convolve(self.dropout(x) if at else x, batch.edge_index[:, :edges], targets)
            x = ACTIVATIONS[layer.activation](x)
        return x

    def save(self, path: Path, fanouts: list[int]) -> None:
        """Replaces `path` in one step, so that an interrupted run keeps the previous model."""
        saved = {
            "features": self.features,
            "classes": self.classes,
            "layers": [asdict(layer) for layer in self.layers],
            "fanouts": fanouts,
            "weights": self.state_dict(),
        }
        draft = path.with_name(path.name + ".new")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(saved, draft)
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> tuple["GraphSage", list[int]]:
        """The model that `save` wrote, and the fan-outs that it was evaluated with."""
        with path.open("rb") as file:
            try:
                saved = torch.load(file, map_location="cpu", weights_only=True)
                layers = [Layer(**layer) for layer in saved["layers"]]
                model = cls(saved["features"], saved["classes"], layers, dropout=0)
                model.load_state_dict(saved["weights"])
                return model, saved["fanouts"]
            except Exception as error:
                raise ValueError(f"{path} is not a model that this example saved") from error
