"""Moving the scaling of pixels into the graph, so that only 8-bit pictures cross the bus."""

import math

import numpy as np
import onnx_ir as ir

from metafit.bundle.manifest import CHECKSUM
from metafit.export.stages import assign_stages, stage_checksum
from metafit.graphs.nodes import (
    CONVOLUTIONS,
    TO_FIRST,
    TO_LAST,
    Editor,
    nodes_of,
    shape,
    signature_of,
    tidy,
    upstream,
)

FLOAT, UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


def use_pixels(model: ir.Model, *, transpose_last: bool = False) -> None:
    """Make the inputs uint8, N × H × W × C, and add such outputs for pictures and labels.

    With `transpose_last`, TensorRT-RTX fuses the scaling of the inputs with what follows; a CPU is
    faster without.
    """
    graph, add, signature = model.graph, Editor(model.graph).add, signature_of(model.graph)
    for index, (old, x) in enumerate(zip(list(graph.inputs), signature.inputs, strict=True)):
        graph.inputs[index] = pixels = ir.val(x.pixels, UINT8, [shape(old)[0], *x.size, x.channels])
        levels = add("Cast", pixels, to=FLOAT)
        if not transpose_last:
            levels = add("Transpose", levels, perm=TO_FIRST)
        if x.kind == "mask":
            new = add("Cast", add("Greater", levels, _number(127.5)), to=FLOAT)
        else:
            new = add("Sub", add("Div", levels, _number(x.divisor)), _number(-x.offset))
        old.replace_all_uses_with(add("Transpose", new, perm=TO_FIRST) if transpose_last else new)

    values = {value.name: value for value in graph.outputs}
    for output in (output for output in signature.outputs if output.pixels):
        if output.kind == "labels":
            levels = add("Cast", add("ArgMax", values[output.name], axis=1), to=FLOAT)
        else:
            levels = add("Mul", add("Add", values[output.name], _number(1)), _number(127.5))
            levels = add("Clip", add("Round", levels), _number(0), _number(255))
        graph.outputs.append(add("Cast", add("Transpose", levels, perm=TO_LAST), to=UINT8))
        graph.outputs[-1].name = output.pixels
    tidy(model)


def add_checksums(model: ir.Model) -> None:
    """Add an output of sums that is finite only if each stage's last convolutions are.

    The results themselves would not tell: sampling, tanh and the cast to 8 bits each make a number
    of NaN or infinity. Each stage's sums take in the last one's, and an encoder needs none.
    """
    graph, signature, stage_of = model.graph, signature_of(model.graph), assign_stages(model.graph)
    editor, values = Editor(graph), {value.name: value for value in graph.outputs}
    sums = None
    for cut in (cut for cut in signature.cuts if not cut.photo):
        ends = [values[name] for name in cut.makes or [signature.result.name]]
        after = upstream(ends, lambda node: node.op_type in CONVOLUTIONS)
        own = (n.outputs[0] for n in nodes_of(graph, *CONVOLUTIONS) if stage_of.get(n) == cut.stage)
        last = [_as_rounded(x) for x in own if x in ends or after.intersection(x.consumers())]
        sums = _summed(editor, last or ends, sums)
        sums.name = CHECKSUM if cut is signature.cuts[-1] else stage_checksum(cut)
        graph.outputs.append(sums)
    tidy(model)


def _summed(editor: Editor, tensors: list[ir.Value], earlier: ir.Value | None) -> ir.Value:
    """Sum `tensors` and `earlier` into N × 1 × K × 1, in one TensorRT-RTX launch."""
    add, tensors = editor.add, [editor.add("Cast", x, to=FLOAT) for x in tensors]
    for at, x in enumerate(tensors):
        if shape(x)[0] > 1:  # several views of each item
            tensors[at] = add("Reshape", x, np.array([1, -1, *shape(x)[2:]]))
    if earlier is None or len(tensors) > 1 or len(shape(tensors[0])) != 4:
        row = math.gcd(*(math.prod(shape(x)[1:]) for x in tensors))
        rows = [add("Reshape", x, np.array([0, 1, -1, row])) for x in tensors]
        sums = add("ReduceSum", add("Concat", *rows, axis=2), np.array([3]))
        return sums if earlier is None else add("Concat", earlier, sums, axis=2)
    # The earlier sums join the map as further columns.
    (_, channels, height, _), count = shape(tensors[0]), shape(earlier)[2]
    padding = np.array([0, 0, 0, 0, 0, 0, -count % (channels * height), 0])
    columns = add("Reshape", add("Pad", earlier, padding), np.array([0, channels, height, -1]))
    return add("ReduceSum", add("Concat", tensors[0], columns, axis=3), np.array([1, 3]))


def _as_rounded(value: ir.Value) -> ir.Value:
    """Return the Cast that rounds `value` in emulated FP16, where an overflow first shows."""
    casts = (node.outputs[0] for node in value.consumers() if node.op_type == "Cast")
    return next((x for x in casts if (value.dtype, x.dtype) == (FLOAT, ir.DataType.FLOAT16)), value)


def _number(value: float) -> np.ndarray:
    return np.array(value, np.float32)
