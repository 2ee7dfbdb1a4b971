"""Graphonomy's graph network: from all of a photo's features, one vector for its classifier."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

_PART_EDGES = {1: [2], 2: [3, 5], 3: [4], 5: [6]}
_LABEL_EDGES = {
    1: [2, 13],
    2: [13],
    3: [14, 15],
    4: [13],
    5: [6, 7, 9, 10, 11, 12, 14, 15],
    6: [7, 10, 11, 14, 15, 16, 17],
    7: [9, 10, 11, 12, 14, 15],
    8: [16, 17, 18, 19],
    9: [10, 16, 17, 18, 19],
    10: [11, 12, 13, 14, 15, 16, 17],
    11: [13],
    12: [16, 17],
    16: [18],
    17: [19],
}
PARTS, LABELS = 7, 20


def _adjacency(edges: Mapping[int, list[int]], nodes: int, diagonal: float) -> Tensor:
    joined = diagonal * np.eye(nodes)
    for node, others in edges.items():
        joined[node, others] = joined[others, node] = 1
    degrees = joined.sum(1)
    return torch.from_numpy(joined / np.sqrt(np.outer(degrees, degrees))).float()


class Layer(nn.Module):
    """A linear layer and ReLU, with the weight stored as inputs × outputs."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))

    def forward(self, nodes: Tensor) -> Tensor:
        return (nodes @ self.weight).relu()


class Gathering(Layer):
    """Projects pixels to graph nodes: each node is a weighted sum of the pixels' features."""

    def __init__(self, inputs: int, outputs: int, nodes: int) -> None:
        super().__init__(inputs, outputs)
        self.pre_fea = nn.Parameter(torch.empty(inputs, nodes))

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward((pixels @ self.pre_fea).softmax(2).mT @ pixels)


class Pooling(Layer):
    """Pools the nodes once. The authors do so per pixel, but their softmax cancels that term."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.node_fea_for_hidden = nn.Parameter(torch.empty(inputs, 1))

    def forward(self, nodes: Tensor) -> Tensor:
        return super().forward((nodes @ self.node_fea_for_hidden).mT.softmax(2) @ nodes)


class Reasoning(nn.Module):
    """A graph of 7 parts of the body, the source, informs one of the 20 labels, the target."""

    among_parts: Tensor
    among_labels: Tensor
    kinship: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.source_featuremap_2_graph = Gathering(features, width, PARTS)
        self.source_graph_conv1, self.source_graph_conv2 = Layer(width, width), Layer(width, width)
        self.target_featuremap_2_graph = Gathering(features, width, LABELS)
        self.target_graph_conv1, self.target_graph_conv2 = Layer(width, width), Layer(width, width)
        self.target_graph_conv3, self.transpose_graph = Layer(width, width), Layer(width, width)
        self.fc_graph = Layer(3 * width, width)
        self.target_graph_2_fea = Pooling(width, features)
        affinity = torch.from_numpy(np.loadtxt(Path(__file__).with_name("affinity.tsv")))
        self.register_buffer("among_parts", _adjacency(_PART_EDGES, PARTS, 2), persistent=False)
        self.register_buffer("among_labels", _adjacency(_LABEL_EDGES, LABELS, 1), persistent=False)
        self.register_buffer("kinship", affinity.float().softmax(1), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        pixels = features.flatten(2).mT
        parts = self.source_featuremap_2_graph(pixels)
        labels = self.target_featuremap_2_graph(pixels)
        for of_parts, of_labels in (
            (self.source_graph_conv1, self.target_graph_conv1),
            (self.source_graph_conv2, self.target_graph_conv2),
            (self.source_graph_conv2, self.target_graph_conv3),  # as the weights were trained
        ):
            parts = of_parts(self.among_parts @ parts)
            alike = (_unit(labels) @ _unit(parts).mT).softmax(2) @ parts
            akin = self.transpose_graph(self.kinship @ parts)
            mixed = self.fc_graph(torch.cat([labels, alike, akin], 2))
            labels = of_labels(self.among_labels @ mixed)
        pooled: Tensor = self.target_graph_2_fea(labels)
        return pooled.view(len(pooled), -1, 1, 1)


def _unit(rows: Tensor) -> Tensor:
    return rows / (rows * rows).sum(2, keepdim=True).sqrt().clamp(min=1e-12)
