"""Which layers FP16 cannot hold: those near overflow, and those whose rounding costs the most.

A layer here is a convolution with the nodes that follow it, up to the next convolutions.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from metafit.calibration.layers import Layer, convolution_names, work
from metafit.calibration.search import fewest_in_float
from metafit.export.precision import TOUCHY, float_nodes, keep_in_fp32, own_type
from metafit.export.rewrites.upsampled_conv import transpose_upsampling
from metafit.graphs.nodes import CONVOLUTIONS, Editor, attribute, constant, operands, shape, tidy
from metafit.graphs.ops import apply
from metafit.graphs.walker import Inputs, execute

log = logging.getLogger(__name__)

_CACHED_SUMS = 2**16  # so many stay in the processor's cache from one step to the next
_ROOMY = torch.finfo(torch.float16).max / 4
"""The largest value allowed in FP16. It leaves room for photos that the build never saw."""


def fit_into_half(
    model: ir.Model,
    traced: ir.Model,
    samples: Sequence[Inputs],
    trial: Callable[[ir.Model], float],
    floor_db: float,
) -> tuple[ir.Model, tuple[str, ...]]:
    """Mark the layers that must stay in FP32; return the marked copy and their names.

    `trial` tells by how many dB a graph passes its floor. If no choice of layers does, FP16 is not
    at fault, and the caller's check fails.
    """
    layers = HalfLayers(model, traced)
    if in_fp32 := layers.observe(samples):
        log.info("%d layers come near FP16's largest number, and stay in fp32", len(in_fp32))
    if (margin := trial(layers.graph(in_fp32))) < 0:
        log.info("fp16 misses its floor by %.1f dB; finding the layers at fault", -margin)
        suspects = list(dict.fromkeys([*in_fp32, *layers.touchy]))
        if layers.touchy and trial(layers.graph(suspects)) >= 0:
            in_fp32 = suspects
        else:
            in_fp32 = layers.fewest_for(floor_db, trial, samples, in_fp32) or in_fp32
    return layers.graph(in_fp32), tuple(in_fp32)


class HalfLayers:
    """A float graph's layers, by name, for choosing those that stay in FP32."""

    def __init__(self, model: ir.Model, traced: ir.Model) -> None:
        self._model = model
        names = convolution_names(model, traced)
        self._work = {name: work(node) for node, name in names.items()}
        self.touchy = [name for node, name in names.items() if TOUCHY in node.metadata_props]
        position = {node: index for index, node in enumerate(model.graph)}
        owner = {node: node for node in names}
        for node in model.graph:
            if before := [owner[other] for other in node.predecessors() if other in owner]:
                owner.setdefault(node, max(before, key=position.__getitem__))
        for node in reversed(model.graph):  # what precedes every convolution joins the first
            if after := [owner[other] for other in node.successors() if other in owner]:
                owner.setdefault(node, min(after, key=position.__getitem__))
        exact = float_nodes(model.graph)
        self._input_means: dict[ir.Node, NDArray[Any]] = {}
        self._layer_of = {node: names[owner[node]] for node in owner if node not in exact}

    def graph(self, in_fp32: Collection[str]) -> ir.Model:
        """Copy the model, with these layers marked as FP32 and the others' biases corrected."""
        copy = self._model.clone()
        editor = Editor(copy.graph)
        for node, twin in zip(self._model.graph, copy.graph, strict=True):
            if self._layer_of.get(node) in in_fp32:
                keep_in_fp32(twin)
            elif node in self._input_means:
                bias = _bias_for_half(Layer("", node), self._input_means[node])
                twin.replace_input_with(2, editor.initializer(bias))
        tidy(copy)
        return copy

    def observe(self, samples: Sequence[Inputs]) -> list[str]:
        """Record each convolution's mean input, and name the layers near FP16's limit."""
        found: dict[str, None] = {}

        def step(node: ir.Node, given: Sequence[Any]) -> Tensor:
            result = apply(node, given)
            if node not in self._layer_of:
                return result
            floats = (x for x in (*given, result) if x is not None and x.is_floating_point())
            if any(x.numel() and x.abs().max() > _ROOMY for x in floats):
                found[self._layer_of[node]] = None
            if node.op_type in CONVOLUTIONS and _has_fixed_weight_and_bias(node):
                means = given[0].mean((0, 2, 3)).numpy() / len(samples)
                self._input_means[node] = self._input_means.get(node, 0) + means
            return result

        for inputs in samples:
            execute(self._model.graph, inputs, step)
        return list(found)

    def fewest_for(
        self,
        floor: float,
        trial: Callable[[ir.Model], float],
        samples: Sequence[Inputs],
        in_fp32: Sequence[str],
    ) -> list[str] | None:
        """Add to `in_fp32` the fewest layers that let `trial` pass; None if no choice does."""
        damage, total = self._damage(samples, in_fp32), sum(self._work.values())
        order = sorted(damage, key=lambda name: damage[name] / self._work[name], reverse=True)

        def with_first(count: int) -> float:
            margin = trial(self.graph({*in_fp32, *order[:count]}))
            log.info("trial: %+.1f dB with %d layers in fp32", margin, len(in_fp32) + count)
            return floor + margin

        shares, damages = [self._work[name] / total for name in order], [damage[n] for n in order]
        count = fewest_in_float(shares, damages, with_first, floor) if order else None
        return None if count is None else [*in_fp32, *order[:count]]

    def _damage(self, samples: Sequence[Inputs], in_fp32: Collection[str]) -> dict[str, float]:
        """Estimate each layer's squared error as `ranking.py` does, on its worst sample."""
        worst = {name: 0.0 for name in self._layer_of.values() if name not in in_fp32}
        damage, random = defaultdict[str, float](float), torch.Generator().manual_seed(0)

        def record(node: ir.Node, given: Sequence[Any], exact: Tensor, gradient: Tensor) -> None:
            effect = gradient * (_in_half(node, given) - exact)
            by_channel = effect.reshape(effect.shape[:2].numel(), -1).sum(1)
            damage[self._layer_of[node]] += float(by_channel.square().sum())

        def step(node: ir.Node, given: Sequence[Any]) -> Tensor:
            result = apply(node, given)
            if self._layer_of.get(node) in worst and result.requires_grad:
                values = [x if x is None else x.detach() for x in given]
                hook = partial(record, node, values, result.detach())
                result.register_hook(hook)  # type: ignore[no-untyped-call]
            return result

        for inputs in samples:
            watched = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
            with torch.enable_grad():
                outputs = list(execute(self._model.graph, watched, step).values())
                signs = [
                    (torch.randint(2, x.shape, generator=random) * 2.0 - 1)
                    / (x.numel() ** 0.5 * x.detach().abs().max().clamp(min=1))
                    for x in outputs
                ]
                torch.autograd.backward(outputs, signs)
            worst = {name: max(most, damage.pop(name, 0.0)) for name, most in worst.items()}
        return worst


def _has_fixed_weight_and_bias(node: ir.Node) -> bool:
    """Tell whether its bias can be corrected. Adding one to other layers gained nothing."""
    fixed = sum(constant(value) is not None for value in node.inputs[1:]) == 2
    return fixed and (node.op_type == "Conv" or attribute(node, "group", 1) == 1)


def _bias_for_half(layer: Layer, input_means: NDArray[Any]) -> NDArray[np.float32]:
    """Compute a bias that cancels the mean error of the weights' rounding to FP16.

    That error is the same at every pixel of a plain cloth, so it moves a flow more than noise does.
    """
    errors = (layer.weight.astype(np.float16) - layer.weight).sum((2, 3))
    groups = len(input_means) // errors.shape[1]
    drift = errors.reshape(groups, -1, errors.shape[1]) @ input_means.reshape(groups, -1, 1)
    # Each pixel that a transposed convolution makes meets only this share of its taps.
    share = math.prod(shape(layer.source)[2:]) / math.prod(shape(layer.node.outputs[0])[2:])
    return np.asarray(layer.bias - drift.ravel() * (share if layer.transposed else 1), np.float32)


def with_half_sums(model: ir.Model, inputs: Inputs, channels: int | None) -> dict[str, Tensor]:
    """Emulate `model` in FP16, with convolutions that round their sums every `channels`.

    TensorRT may pick such kernels: they are twice as fast on GeForce cards. None sums in FP32.
    """
    transpose_upsampling(model := model.clone())
    exact = float_nodes(model.graph)

    def step(node: ir.Node, given: Sequence[Any]) -> Tensor:
        if node in exact:
            return apply(node, given)
        if channels and node.op_type in CONVOLUTIONS and attribute(node, "group", 1) == 1:
            x, *parameters = map(_rounded, given[: len(operands(node))])
            return torch.cat([_summed_in_half(node, channels, one[None], *parameters) for one in x])
        return _in_half(node, given)

    return execute(model.graph, inputs, step)


def _in_half(node: ir.Node, given: Sequence[Any]) -> Tensor:
    narrowed = [
        x if x is None or own_type(node, index) else _rounded(x) for index, x in enumerate(given)
    ]
    return _rounded(apply(node, narrowed))


def _summed_in_half(
    node: ir.Node, channels: int, x: Tensor, weight: Tensor, *bias: Tensor
) -> Tensor:
    """Convolve one tap and a few input channels at a time, as a tensor core does."""
    transposed = node.op_type == "ConvTranspose"
    top, left, bottom, right = attribute(node, "pads", [0] * 4)
    strides, dilations = attribute(node, "strides", [1, 1]), attribute(node, "dilations", [1, 1])
    total = x.new_zeros(shape(node.outputs[0])[1:])
    height, width = total.shape[1:]
    # A convolution reads a strided window of its padded input; a transposed one writes one.
    padded = functional.pad(total if transposed else x[0], (left, right, top, bottom))
    extents = x.shape[2:] if transposed else (height, width)
    for tap in product(*map(range, weight.shape[2:])):
        rows, columns = (
            slice(at * gap, at * gap + stride * (extent - 1) + 1, stride)
            for at, gap, stride, extent in zip(tap, dilations, strides, extents, strict=True)
        )
        window, matrix = padded[:, rows, columns], weight[:, :, tap[0], tap[1]]
        if transposed:
            window.copy_(_add_products(window, matrix.T, x[0], channels))
        else:
            total = _add_products(total, matrix, window, channels)
    if transposed:
        total = padded[:, top : top + height, left : left + width]
    return _rounded(total + bias[0].view(-1, 1, 1) if bias else total)[None]


def _add_products(total: Tensor, matrix: Tensor, x: Tensor, channels: int) -> Tensor:
    parts, done = torch.split(matrix.contiguous(), channels, 1), []
    pixels, earlier = x.flatten(1), total.flatten(1)
    for at in range(0, pixels.shape[1], span := max(1, _CACHED_SUMS // len(total))):
        sums = earlier[:, at : at + span].clone(memory_format=torch.contiguous_format)
        narrow = sums.half()
        for part, rows in zip(parts, torch.split(pixels[:, at : at + span], channels), strict=True):
            sums.copy_(narrow.copy_(sums.addmm_(part, rows)))
        done.append(sums)
    return torch.cat(done, 1).view(total.shape)


def _rounded(x: Tensor) -> Tensor:
    return x.half().float() if x.is_floating_point() else x
