"""Giving custom nodes their meaning: as TensorRT plugins, as functions, or written out."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from metafit.graphs.nodes import DOMAIN, tidy
from metafit.plugins.onnx_nodes import default_attributes, function_of


def attach_functions(model: ir.Model) -> None:
    """Give each custom node its function and plugin names. Call it last: optimisers inline."""
    custom = [node for node in model.graph if node.domain == DOMAIN]
    for node in custom:
        for default in ir.convenience.convert_attributes(default_attributes(node.op_type)):
            node.attributes.setdefault(default.name, default)
        if node.op_type != "ComposeFlow":  # A flow is always FP32.
            node.attributes.add(ir.AttrInt64("result_type", node.outputs[0].dtype or 0))
    pending = sorted({node.op_type for node in custom})
    for op_type in pending:
        function = function_of(op_type, model.opset_imports[""])
        model.functions[function.identifier()] = function
        pending += sorted({n.op_type for n in function if n.domain == DOMAIN} - set(pending))
    if custom:
        model.opset_imports[DOMAIN] = 1
    else:
        model.opset_imports.pop(DOMAIN, None)


def inline_functions(model: ir.Model) -> None:
    """Replace each custom node by its function's standard ops."""
    attach_functions(model)
    passes.InlinePass()(model)
    model.opset_imports.pop(DOMAIN, None)
    tidy(model)
