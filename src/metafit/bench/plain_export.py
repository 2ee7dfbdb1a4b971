"""The network exported with no rewrite and no custom node, on each runtime."""

import copy
import dataclasses
import tempfile
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from metafit.bench.torch_peers import Peer
from metafit.building.writer import write_bundle
from metafit.engines.targets import open_compiler
from metafit.export.graph import keep_outputs, shape
from metafit.export.pipeline import CPU_BACKENDS
from metafit.export.pixels import use_pixels
from metafit.export.precision import convert_to_half
from metafit.export.rewrites.batch_norm import fold_batch_norm
from metafit.export.stages import StageGraph, with_dynamic_batch
from metafit.export.trace import trace
from metafit.manifest import BackendName, Manifest, TensorSpec
from metafit.models.network import TryOnNetwork
from metafit.plugins.torch_ops import plain_correlation
from metafit.runtime.backend import Tensors, open_backend


@dataclasses.dataclass
class PlainExport:
    """Runs as a bundle of one stage, so that peers get our buffers and CUDA graphs too."""

    network: TryOnNetwork
    like: Manifest
    items: list[Tensors]
    device: int
    threads: int | None
    resources: ExitStack

    @cached_property
    def _traced(self) -> ir.Model:
        plain = copy.copy(self.network)
        plain.correlate = plain_correlation
        model = trace(plain, self.like.size)
        keep_outputs(model, ["tryon"])
        fold_batch_norm(model)  # as torch.onnx.export does by default
        return model

    def on(self, backend: BackendName) -> Peer:
        half = backend not in CPU_BACKENDS and self.like.precision != "fp32"
        manifest = dataclasses.replace(
            self.like,
            backend=backend,
            precision="fp16" if half else "fp32",
            max_batch=len(self.items),
            native_plugins=False,
        )
        opening = open_compiler(
            backend,
            gpu=None,
            device=self.device,
            precision=manifest.precision,
            max_batch=manifest.max_batch,
            native_plugins=None,
        )
        folder = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        with opening as compiler:
            manifest = dataclasses.replace(manifest, gpu=compiler.gpu if compiler else None)
            bundle = write_bundle(folder, manifest, [self._stage(half)], compiler, {})
        opened = open_backend(bundle, device=self.device, threads=self.threads)
        self.resources.enter_context(closing(opened))
        return Peer(
            lambda: opened.run(self.items, ["picture"]),
            lambda: np.stack([item["tryon"] for item in opened.run(self.items, ["tryon"])]),
        )

    def _stage(self, half: bool) -> StageGraph:
        model = self._traced.clone()
        if half:
            convert_to_half(model)
        use_pixels(model)
        inputs = tuple(TensorSpec(str(v.name), "uint8", shape(v)[1:]) for v in model.graph.inputs)
        outputs = tuple(self.like.tensors[name] for name in ("tryon", "picture"))
        if len(self.items) > 1:
            with_dynamic_batch(model)
        return StageGraph("whole", model, inputs, outputs)
