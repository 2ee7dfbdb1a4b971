"""Write the network as the ONNX file that the package ships, with its weights in FP16."""

import io
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from metafit.images.garment_reader import NETWORK_SIZE
from tools.garment_reader.network import Reader


def _halve_kernels(graph: onnx.GraphProto) -> None:
    for tensor in graph.initializer:
        if len(tensor.dims) == 4 and tensor.data_type == onnx.TensorProto.FLOAT:
            name, values = tensor.name, numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.fp16"))
            cast = helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)


def export(reader: Reader, output: Path) -> None:
    file = io.BytesIO()
    torch.onnx.export(
        reader.eval(),
        (torch.zeros(1, 3, *NETWORK_SIZE),),
        file,
        input_names=["photo"],
        output_names=["mask", "kind"],
        opset_version=17,
        dynamo=False,
    )
    model = onnx.load_from_string(file.getvalue())
    _halve_kernels(model.graph)
    onnx.checker.check_model(model)
    onnx.save(model, output)
