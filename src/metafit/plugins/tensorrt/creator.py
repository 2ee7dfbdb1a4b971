"""Makes a plugin from a node's attributes or an engine's fields. Import it after `library.load`."""

from typing import Any

from metafit.plugins.tensorrt import library
from metafit.plugins.tensorrt.ops import NAMESPACE, VERSION, Op
from metafit.plugins.tensorrt.plugin import Plugin, fields
from metafit.plugins.tensorrt.reports import reported

trt = library.loaded()


class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc, name-defined]
    def __init__(self, op: Op) -> None:
        super().__init__()
        self.name = op.name
        self.plugin_version = VERSION
        self.plugin_namespace = NAMESPACE
        self.field_names = self._fields = fields(op, 0)
        self._op = op

    @reported
    def create_plugin(self, _name: str, given: Any, _phase: Any) -> Plugin:
        attribute = self._op.attribute
        if attribute is None:
            return Plugin(self._op, 0)
        values = [field.data.item() for field in given if field.name == attribute.name]
        return Plugin(self._op, values[0] if values else attribute.default)
