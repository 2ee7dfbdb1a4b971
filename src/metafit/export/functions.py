"""Giving custom nodes their meaning: as TensorRT plugins, as functions, or written out."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from metafit.export import function_bodies
from metafit.graphs.nodes import DOMAIN, operands, tidy
from metafit.plugins.tensorrt.ops import LAYOUT, OPS, VERSION

_PLUGIN = [
    ir.AttrString("plugin_namespace", DOMAIN),  # or TensorRT inlines the function instead
    ir.AttrString("plugin_version", VERSION),
]


def attach_functions(model: ir.Model) -> None:
    """Give each custom node its function and plugin names. Call it last: optimisers inline."""
    custom = [node for node in model.graph if node.domain == DOMAIN]
    for node in custom:
        for default in (*ir.convenience.convert_attributes(OPS[node.op_type].defaults), *_PLUGIN):
            node.attributes.setdefault(default.name, default)
        if node.op_type != "ComposeFlow":  # A flow is always FP32.
            node.attributes.add(ir.AttrInt64("result_type", node.outputs[0].dtype or 0))
    pending = sorted({node.op_type for node in custom})
    for op_type in pending:
        body = getattr(function_bodies, op_type).to_function_proto()
        body.attribute.extend([LAYOUT.name, *(marker.name for marker in _PLUGIN)])
        function = ir.serde.deserialize_function(body)
        for cast in [node for node in function if node.op_type == "CastLike"]:
            # ONNX Script wraps each literal in one, which stops OpenCV; ours have the right types.
            cast.outputs[0].replace_all_uses_with(operands(cast)[0])
            function.remove(cast, safe=True)
        function.opset_imports[""] = model.opset_imports[""]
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
