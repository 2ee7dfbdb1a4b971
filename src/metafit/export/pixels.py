"""Moving the scaling of pixels into the graph, so that only 8-bit pictures cross the bus."""

import math

import numpy as np
import onnx_ir as ir

from metafit.export.graph import CONVOLUTIONS, Editor, nodes_of, shape, tidy, upstream
from metafit.export.rewrites.channels_last import TO_FIRST, TO_LAST
from metafit.export.sources import photo_sources

FLOAT, UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


def use_pixels(model: ir.Model, *, transpose_last: bool = False) -> None:
    """Each input `x` becomes `x_pixels`, and `picture` joins the outputs: uint8, N × H × W × C.

    So does `checksum`, which shows a NaN that the picture would hide. With `transpose_last`,
    TensorRT-RTX fuses the scaling of the inputs with what follows; a CPU is faster without.
    """
    graph, editor = model.graph, Editor(model.graph)
    half_range, one = np.array(127.5, np.float32), np.array(1, np.float32)
    for index, old in enumerate(list(graph.inputs)):
        batch, channels, height, width = shape(old)
        pixels = ir.val(f"{old.name}_pixels", UINT8, [batch, height, width, channels])
        graph.inputs[index] = pixels
        levels = editor.add("Cast", pixels, to=FLOAT)
        if not transpose_last:
            levels = editor.add("Transpose", levels, perm=TO_FIRST)
        if old.name == "mask":
            new = editor.add("Cast", editor.add("Greater", levels, half_range), to=FLOAT)
        else:
            new = editor.add("Sub", editor.add("Div", levels, half_range), one)
        if transpose_last:
            new = editor.add("Transpose", new, perm=TO_FIRST)
        old.replace_all_uses_with(new)

    outputs = {value.name: value for value in graph.outputs}
    tryon = outputs["tryon"]
    levels = editor.add("Round", editor.add("Mul", editor.add("Add", tryon, one), half_range))
    levels = editor.add("Clip", levels, np.array(0, np.float32), np.array(255, np.float32))
    picture = editor.add("Cast", editor.add("Transpose", levels, perm=TO_LAST), to=UINT8)
    picture.name = "picture"
    graph.outputs.append(picture)
    if "flow" in outputs:  # A graph that is cut down to `tryon` is only ever timed.
        graph.sort()
        graph.outputs.extend(_checksums(graph, outputs["flow"], tryon))
    tidy(model)


def _checksums(graph: ir.Graph, flow: ir.Value, tryon: ir.Value) -> list[ir.Value]:
    """A few sums, which are finite only if all that the last convolutions give is.

    The results themselves would not tell: sampling, tanh and the cast to 8 bits each make a
    number of NaN or infinity. In these shapes each of the two takes TensorRT-RTX one launch.
    """
    add, offsets = Editor(graph).add, _last_convolutions(graph, flow)
    rendered = [value for value in _last_convolutions(graph, tryon) if value not in offsets]
    row = math.gcd(*(math.prod(shape(offset)[1:]) for offset in offsets))
    rows = [add("Reshape", add("Cast", x, to=FLOAT), np.array([0, 1, -1, row])) for x in offsets]
    of_flow = add("ReduceSum", add("Concat", *rows, axis=2), np.array([3]))
    of_all = of_flow
    for x in rendered:  # The sums so far join it as further columns.
        (_, channels, height, _), count = shape(x), shape(of_all)[2]
        padding = np.array([0, 0, 0, 0, 0, 0, -count % (channels * height), 0])
        columns = add("Reshape", add("Pad", of_all, padding), np.array([0, channels, height, -1]))
        joined = add("Concat", add("Cast", x, to=FLOAT), columns, axis=3)
        of_all = add("ReduceSum", joined, np.array([1, 3]))
    of_flow.name, of_all.name = "flow_checksum", "checksum"
    return [of_flow, of_all]


def _last_convolutions(graph: ir.Graph, result: ir.Value) -> list[ir.Value]:
    """The outputs of those that lead to `result` through no other, the encoders' aside."""
    after, sources = upstream([result], lambda n: n.op_type in CONVOLUTIONS), photo_sources(graph)
    outputs = (node.outputs[0] for node in nodes_of(graph, *CONVOLUTIONS))
    last = (x for x in outputs if len(sources[x]) > 1 and after.intersection(x.consumers()))
    return list(map(_as_rounded, last))


def _as_rounded(value: ir.Value) -> ir.Value:
    """Where FP16 is emulated, it is the Cast after a node that overflows."""
    [rounded, *_] = value.consumers()[0].outputs
    return rounded if (value.dtype, rounded.dtype) == (FLOAT, ir.DataType.FLOAT16) else value
