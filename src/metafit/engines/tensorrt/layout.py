"""Feature maps that cross between engines without a copy on either side.

A stage's ONNX has an N × H × W × C tensor behind a Transpose, and TensorRT runs that as a copy. An
N × C × H × W tensor in its format HWC8 has the same bytes if 8 divides C, and convolutions and
plugins read and write it in place.
"""

import onnx_ir as ir

from metafit.plugins.tensorrt.formats import fits_hwc8


def drop_boundary_transposes(graph: ir.Graph) -> set[str]:
    """Returns the names of the inputs and outputs that must now be given the format HWC8."""
    names = set()
    for index, old in enumerate(list(graph.inputs)):
        readers = old.consumers()
        if _fits(old) and len(readers) == 1 and _transposes(readers[0], (0, 3, 1, 2)):
            [result] = readers[0].outputs
            if not result.is_graph_output():
                graph.inputs[index] = new = ir.Value()
                result.replace_all_uses_with(new)
                graph.remove(readers[0], safe=True)
                names.add(_take_over(new, old))
    for index, old in enumerate(list(graph.outputs)):
        writer = old.producer()
        if writer and _fits(old) and not old.uses() and _transposes(writer, (0, 2, 3, 1)):
            source = writer.inputs[0]
            if source and source.producer() and not source.is_graph_output():
                graph.outputs[index] = source
                graph.remove(writer, safe=True)
                names.add(_take_over(source, old))
    return names


def _fits(value: ir.Value) -> bool:
    if value.dtype is None or value.shape is None or len(value.shape) != 4:
        return False
    channels = value.shape[3]
    return isinstance(channels, int) and fits_hwc8(value.dtype.numpy().name, channels)


def _transposes(node: ir.Node, order: tuple[int, ...]) -> bool:
    return node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == order


def _take_over(new: ir.Value, old: ir.Value) -> str:
    assert old.shape is not None
    batch, height, width, channels = old.shape
    new.name, new.type, new.shape = old.name, old.type, ir.Shape([batch, channels, height, width])
    return str(new.name)
