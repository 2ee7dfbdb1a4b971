"""PyTorch to ONNX, with each correlation as one node."""

import ast
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from metafit.bundle.signature import Size
from metafit.errors import BuildError
from metafit.export.precision import TOUCHY, keep_in_fp32
from metafit.graphs.nodes import DOMAIN, OPSET, Editor, nodes_of, operands, set_signature, tidy
from metafit.models.network import Network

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


def trace(network: Network, size: Size) -> ir.Model:
    """Export the network to ONNX for one item, with all of its named tensors as outputs."""
    signature = network.signature(size)
    inputs = tuple(torch.zeros(1, x.channels, *x.size) for x in signature.inputs)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns without torchvision
    with warnings.catch_warnings(), torch.no_grad(), _naming_the_cause(network):
        warnings.simplefilter("ignore", FutureWarning)
        names = list(network(*inputs))
        program = torch.onnx.export(
            network,
            inputs,
            input_names=[x.name for x in signature.inputs],
            opset_version=OPSET,
            custom_translation_table={torch.ops.metafit.correlation.default: _correlation_node},
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model: ir.Model = program.model
    fold_constants(model)
    _name_outputs(model, names, signature.results)
    in_fp32 = [node for node in model.graph if set(_modules(node)) & set(network.fp32_modules)]
    touchy = [node for node in model.graph if set(_modules(node)) & set(network.touchy_modules)]
    _name_computed_weights(model.graph)
    _forget_origins(model)
    for node in in_fp32:
        keep_in_fp32(node)
    for node in touchy:
        node.metadata_props[TOUCHY] = "yes"
    set_signature(model.graph, signature)
    return model


@contextmanager
def _naming_the_cause(network: Network) -> Iterator[None]:
    """Report what stopped the exporter. Its own message starts with general advice."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        raise BuildError(
            f"PyTorch cannot export {type(network).__name__} to ONNX: {first_line}\n"
            "Run again with --traceback to see where."
        ) from error


def _name_outputs(model: ir.Model, names: Sequence[str], results: Sequence[str]) -> None:
    """Name the outputs. `forward` may return an input, or one tensor under several names."""
    graph, taken = model.graph, set(model.graph.inputs)
    for at, name in sorted(enumerate(names), key=lambda pair: pair[1] not in results):
        if graph.outputs[at] in taken or graph.outputs[at].is_initializer():
            graph.outputs[at] = Editor(graph).add("Identity", graph.outputs[at])
        graph.outputs[at].name = name
        taken.add(graph.outputs[at])
    tidy(model)


def _modules(node: ir.Node) -> list[str]:
    """Name the modules whose `forward` made this node, from the outermost."""
    scopes: list[str] = ast.literal_eval(
        node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")
    )
    return scopes[:-1]  # the last is the node's own


def _name_computed_weights(graph: ir.Graph) -> None:
    """Name each weight that `forward` computes after its module, for the reports."""
    for node in nodes_of(graph, "Conv", "ConvTranspose"):
        weight, module = operands(node)[1], (_modules(node) or [""])[-1]
        if weight.is_initializer() and "." not in str(weight.name):
            names = (f"{module}{f'/{number}' * (number > 1)}.weight" for number in count(1))
            weight.name = next(name for name in names if name not in graph.initializers)


def _forget_origins(model: ir.Model) -> None:
    """Remove the exporter's metadata, whose stack traces hold this machine's paths."""
    model.graph.metadata_props.clear()
    model.metadata_props.clear()
    for node in model.graph:
        node.metadata_props.clear()
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                value.metadata_props.clear()


_LARGEST_FOLDED = 2**26  # elements; well above the sampling grid of any allowed size


def fold_constants(model: ir.Model) -> None:
    """Fold every node that depends on no input into an initializer."""
    onnxscript.optimizer.fold_constants_ir(
        model,
        onnx_shape_inference=True,
        input_size_limit=_LARGEST_FOLDED,
        output_size_limit=_LARGEST_FOLDED,
        should_fold=lambda _: True,
    )
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    tidy(model)
