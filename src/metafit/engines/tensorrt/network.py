"""ONNX to a strongly typed TensorRT network, with every custom node a plugin."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from metafit.engines.tensorrt.layout import avoid_copies, drop_boundary_transposes
from metafit.errors import BuildError
from metafit.plugins.tensorrt import library
from metafit.plugins.tensorrt.ops import LAYOUT, NAMESPACE, OPS, VERSION
from metafit.plugins.tensorrt.reports import Messages, logger, one_line


class ParsedStage:
    """A stage's ONNX graph, with the tensor layouts and attributes that its engine needs."""

    def __init__(self, file: Path, *, linear_io: bool = False) -> None:
        self._model = ir.load(file, "protobuf")
        self.file = file
        self.custom_nodes = [node for node in self._model.graph if node.domain == NAMESPACE]
        self.channels_last = set() if linear_io else drop_boundary_transposes(self._model.graph)
        layouts = avoid_copies(self.custom_nodes) if library.is_rtx() else {}
        for node in self.custom_nodes:
            node.attributes.add(ir.AttrInt64(LAYOUT.name, int(layouts.get(node, 0))))
            defaults = OPS[node.op_type].defaults if node.op_type in OPS else {}
            for default in ir.convenience.convert_attributes(defaults):
                node.attributes.setdefault(default.name, default)  # Or the parser warns.

    def parse(self, builder: Any, report: Messages) -> tuple[Any, Any]:
        """Return the network and its parser, which holds the weights until the engine is built."""
        trt = library.loaded()
        self._check_creators(builder.get_plugin_registry())
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger())
        if not parser.parse(ir.to_proto(self._model).SerializeToString(), str(self.file)):
            raise BuildError(f"TensorRT cannot read {self.file.name}{_fault(parser, report)}")
        self._check_network(network)
        for tensor in (*inputs(network), *map(network.get_output, range(network.num_outputs))):
            if tensor.name in self.channels_last:
                tensor.allowed_formats = 1 << int(trt.TensorFormat.HWC8)
        return network, parser

    def check_engine(self, engine: bytes) -> None:
        """Look for each plugin's name in the engine, since TensorRT's inspector needs a GPU."""
        for op in sorted({node.op_type for node in self.custom_nodes}):
            if op.encode() not in engine:
                raise BuildError(f"the engine for {self.file.name} lacks the {op} plugin")

    def _check_creators(self, registry: Any) -> None:
        """Refuse a plugin library from an older metafit, which would ignore newer attributes."""
        for op in (OPS[name] for name in OPS.keys() & {n.op_type for n in self.custom_nodes}):
            creator = registry.get_creator(op.name, VERSION, NAMESPACE)
            known = {field.name for field in creator.field_names}
            if unknown := [name for name in op.defaults if name not in known]:
                raise BuildError(
                    f"the plugin library is from an older metafit: its {op.name} lacks "
                    f"{unknown[0]}.\nMake it again with: metafit-export plugins -o FILE"
                )

    def _check_network(self, network: Any) -> None:
        """Refuse a node that the parser silently inlined because it found no plugin for it."""
        kind = library.loaded().LayerType.PLUGIN_V3
        plugins = [layer.name for layer in network if layer.type == kind]
        if len(plugins) < len(self.custom_nodes):
            nodes = self.custom_nodes
            node = next((node for node in nodes if node.name not in plugins), nodes[0])
            raise BuildError(
                f"TensorRT replaced the {node.op_type} node {node.name!r} by standard layers.\n"
                f'To become a plugin, it needs the attribute plugin_namespace="{NAMESPACE}".'
            )


def inputs(network: Any) -> list[Any]:
    return [network.get_input(index) for index in range(network.num_inputs)]


def _fault(parser: Any, report: Messages) -> str:
    if not parser.num_errors:
        return f":\n{report.cause}"
    error = parser.get_error(0)
    op = error.node_operator()
    place = f" at the {op} node {error.node_name()!r}" if op else ""
    return f"{place}:\n{report.cause if report.plugin_failures else one_line(error.desc())}"
