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
        self._op = op
        self._defaults = op.defaults
        self._fields = fields(op, self._defaults)
        self.field_names = self._collection = trt.PluginFieldCollection(self._fields)

    @reported
    def create_plugin(self, _name: str, given: Any, _phase: Any) -> Plugin:
        values = {field.name: field.data.item() for field in given if field.name in self._defaults}
        return Plugin(self._op, self._defaults | values)
