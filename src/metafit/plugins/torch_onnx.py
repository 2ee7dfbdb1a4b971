"""Correlation under a plain `torch.onnx.export`: a node that is a plugin, and has a function.

This is imported only while an export is tracing the op.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.onnx import register_custom_op_symbolic  # type: ignore[attr-defined]

from metafit.errors import InputError
from metafit.plugins.onnx_nodes import default_attributes, function_of
from metafit.plugins.tensorrt.ops import NAMESPACE
from metafit.plugins.tensors import DISPLACEMENTS

_OP = "Correlation"
_NODE = f"{NAMESPACE}::{_OP}"
_OLDEST_OPSET = 15  # for Shape's start and end
_TYPES = {torch.float16: ir.DataType.FLOAT16, torch.float32: ir.DataType.FLOAT}


def exported_correlation(a: Tensor, b: Tensor) -> Tensor:
    """Trace the node, between the casts and copies that its plugin needs."""
    result_type = torch.promote_types(a.dtype, b.dtype)
    dtype = result_type if result_type in _TYPES else torch.float32
    operands = [_dense(x if x.dtype == dtype else x.to(dtype)) for x in (a, b)]
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        register_custom_op_symbolic("metafit::cost_volume", _torchscript_node, 1)
        costs = torch.ops.metafit.cost_volume(*operands)
    else:
        attach_function_on_saving()
        shape = [a.shape[0], DISPLACEMENTS, *a.shape[2:]]
        costs = torch.onnx.ops.symbolic(
            _NODE, operands, _attributes(dtype), dtype=dtype, shape=shape, version=1
        )
    return _dense(costs) if dtype == result_type else costs.to(result_type)


def _dense(x: Tensor) -> Tensor:
    """Copy `x`, or TensorRT-RTX 1.7 may hand the plugin a view with gaps, which it would misread.

    That happens beside a concatenation. A builder would remove an Identity.
    """
    return torch.maximum(x, x.new_full((), -torch.inf))


def _attributes(dtype: torch.dtype) -> dict[str, Any]:
    return default_attributes(_OP) | {"result_type": int(_TYPES[dtype])}


def _torchscript_node(graph: Any, a: Any, b: Any) -> Any:
    """Write the node for `dynamo=False`, which asks what is registered under its name for more."""
    if graph.opset < _OLDEST_OPSET:
        raise InputError(f"export metafit's correlation with opset_version={_OLDEST_OPSET} or more")
    function = ir.serde.serialize_function(function_of(_OP, graph.opset))
    provider: Any = SimpleNamespace(to_function_proto=lambda: function)
    register_custom_op_symbolic(_NODE, provider, 1)
    attributes = _attributes(a.type().dtype()).items()
    node = graph.op(_NODE, a, b, **{f"{name}_{type(x).__name__[0]}": x for name, x in attributes})
    batch, _, height, width = a.type().varyingSizes() or [None] * 4
    return node.setType(a.type().with_sizes([batch, DISPLACEMENTS, height, width]))


@cache
def attach_function_on_saving() -> None:
    """Make the exporter's result add the node's function while it is being written.

    With `dynamo=True`, PyTorch 2.13 and ONNX Script 0.7 inline every function, even with
    `optimize=False`, and offer no hook after that. A model without our node is written as before.
    """
    program: Any = torch.onnx.ONNXProgram
    program.save = _with_function(program.save)
    program.model_proto = property(_with_function(program.model_proto.fget))


def _with_function(write: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(write)
    def writing(program: Any, *args: Any, **kwargs: Any) -> Any:
        model, key = program.model, (NAMESPACE, _OP, "")
        if key in model.functions or all(n.op_identifier() != key for n in model.graph.all_nodes()):
            return write(program, *args, **kwargs)
        model.functions[key] = function_of(_OP, model.opset_imports[""])
        try:
            return write(program, *args, **kwargs)
        finally:  # or a later `optimize()` would inline it
            del model.functions[key]

    return writing
