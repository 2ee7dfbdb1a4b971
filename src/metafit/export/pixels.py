"""Moving the scaling of pixels into the graph, so that only 8-bit pictures cross the bus."""

import numpy as np
import onnx_ir as ir

from metafit.export.graph import Editor, shape, tidy

FLOAT, UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


def use_pixels(model: ir.Model) -> None:
    """Each input `x` becomes `x_pixels`, and `picture` joins the outputs: uint8, N × H × W × C."""
    graph, editor = model.graph, Editor(model.graph)
    half_range, one = np.array(127.5, np.float32), np.array(1, np.float32)
    for index, old in enumerate(list(graph.inputs)):
        batch, channels, height, width = shape(old)
        pixels = ir.val(f"{old.name}_pixels", UINT8, [batch, height, width, channels])
        graph.inputs[index] = pixels
        levels = editor.add("Transpose", editor.add("Cast", pixels, to=FLOAT), perm=[0, 3, 1, 2])
        if old.name == "mask":
            new = editor.add("Cast", editor.add("Greater", levels, half_range), to=FLOAT)
        else:
            new = editor.add("Sub", editor.add("Div", levels, half_range), one)
        old.replace_all_uses_with(new)

    tryon = next(value for value in graph.outputs if value.name == "tryon")
    levels = editor.add("Round", editor.add("Mul", editor.add("Add", tryon, one), half_range))
    levels = editor.add("Clip", levels, np.array(0, np.float32), np.array(255, np.float32))
    picture = editor.add("Cast", editor.add("Transpose", levels, perm=[0, 2, 3, 1]), to=UINT8)
    picture.name = "picture"
    graph.outputs.append(picture)
    tidy(model)
