"""PyTorch to ONNX, with each correlation as one node."""

import logging
import warnings
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch

from metafit.export.graph import DOMAIN, OPSET
from metafit.export.rewrites.constants import fold_constants
from metafit.models.network import TryOnNetwork

INPUT_CHANNELS = {"person": 3, "garment": 3, "mask": 1}

_Parameter = onnx.defs.OpSchema.FormalParameter
_CORRELATION = onnx.defs.OpSchema(
    "Correlation",
    DOMAIN,
    1,
    inputs=[_Parameter("a", "T"), _Parameter("b", "T")],
    outputs=[_Parameter("cost", "T")],
    type_constraints=[("T", ["tensor(float)"], "")],
)


def _correlation_node(a: Any, b: Any) -> Any:
    return onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), "Correlation", _CORRELATION)(
        a, b
    )


def trace(network: TryOnNetwork, size: tuple[int, int]) -> ir.Model:
    """The network on one pair, with all of its named tensors as outputs.

    No node may depend on the batch size: `with_dynamic_batch` only relabels the axis.
    """
    inputs = tuple(torch.zeros(1, channels, *size) for channels in INPUT_CHANNELS.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it misses torchvision aloud
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.onnx.export(
            network,
            inputs,
            input_names=list(INPUT_CHANNELS),
            output_names=list(network(*inputs)),
            opset_version=OPSET,
            custom_translation_table={torch.ops.metafit.correlation.default: _correlation_node},
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model: ir.Model = program.model
    fold_constants(model)
    _forget_origins(model)
    return model


def _forget_origins(model: ir.Model) -> None:
    """The exporter's notes hold stack traces, with this machine's paths in them."""
    model.graph.metadata_props.clear()
    model.metadata_props.clear()
    for node in model.graph:
        node.metadata_props.clear()
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                value.metadata_props.clear()
