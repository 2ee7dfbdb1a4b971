"""Bundles of one hand-made stage."""

import onnx
import onnx.parser
from support import bundle_of

from metafit.bundle.manifest import Stage
from metafit.bundle.signature import Signature
from metafit.files import sha256


def save_graph(file, text):
    header = '<ir_version: 10, opset_import: ["": 18, "metafit": 1]>'
    onnx.save(onnx.parser.parse_model(header + text), file)
    return file


def single_stage(file, inputs, outputs, **fields):
    usual = {
        "signature": Signature((), (), ()),
        "stages": (Stage("only", file.name, tuple(inputs), tuple(outputs)),),
        "files": {file.name: sha256(file)},
        "rebuild_command": "metafit-export build",
    }
    return bundle_of(file.parent, **usual | fields)
