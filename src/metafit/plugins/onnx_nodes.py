"""The attributes and the function with which a custom ONNX node runs on any runtime."""

import onnx_ir as ir

from metafit.plugins import function_bodies
from metafit.plugins.tensorrt.ops import LAYOUT, NAMESPACE, OPS, VERSION

_PLUGIN = {
    "plugin_namespace": NAMESPACE,  # or TensorRT inlines the function instead
    "plugin_version": VERSION,
}


def default_attributes(op_type: str) -> dict[str, float | str]:
    return {**OPS[op_type].defaults, **_PLUGIN}


def function_of(op_type: str, opset: int) -> ir.Function:
    """Make the node's function of standard ops, for a model of that opset."""
    body = getattr(function_bodies, op_type).to_function_proto()
    body.attribute.extend([LAYOUT.name, *_PLUGIN])
    function = ir.serde.deserialize_function(body)
    for cast in [node for node in function if node.op_type == "CastLike"]:
        # ONNX Script wraps each literal in one, which stops OpenCV; ours have the right types.
        assert cast.inputs[0] is not None
        cast.outputs[0].replace_all_uses_with(cast.inputs[0])
        function.remove(cast, safe=True)
    function.opset_imports[""] = opset
    return function
