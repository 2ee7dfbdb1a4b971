"""Bundles of one hand-made stage."""

import onnx
import onnx.parser

from metafit.bundle import Bundle
from metafit.files import sha256
from metafit.manifest import Manifest, Stage


def save_graph(file, text):
    header = '<ir_version: 10, opset_import: ["": 18, "metafit": 1]>'
    onnx.save(onnx.parser.parse_model(header + text), file)
    return file


def single_stage(file, inputs, outputs, **fields):
    manifest = dict.fromkeys(Manifest.__dataclass_fields__) | {
        "stages": (Stage("only", file.name, tuple(inputs), tuple(outputs)),),
        "files": {file.name: sha256(file)},
        "rebuild_command": "metafit-export build",
    }
    return Bundle(file.parent, Manifest(**manifest | fields))
