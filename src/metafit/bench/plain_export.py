"""The network exported with no rewrite and no custom node, on each runtime."""

import copy
import dataclasses
import tempfile
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from metafit.backends import BACKENDS, BackendName, Precision
from metafit.bench.torch_peers import Peer
from metafit.building.builder import NetworkBuilder
from metafit.building.options import BuildOptions
from metafit.bundle import Bundle
from metafit.bundle.signature import Cut
from metafit.engines.targets import open_compiler
from metafit.export.pixels import use_pixels
from metafit.export.precision import convert_to_half
from metafit.export.rewrites.batch_norm import fold_batch_norm
from metafit.export.stages import StageGraph, cut_into_stages, with_dynamic_batch
from metafit.export.trace import trace
from metafit.graphs.nodes import keep_outputs, set_signature
from metafit.models.network import Network
from metafit.plugins.torch_ops import plain_correlation
from metafit.runtime.backend import Tensors
from metafit.runtime.session import open_backend


@dataclasses.dataclass
class PlainExport:
    """A plain export, run as a bundle of one stage so that it gets our buffers and CUDA graphs."""

    network: Network
    like: Bundle
    items: list[Tensors]
    device: int
    threads: int | None
    resources: ExitStack

    @cached_property
    def _traced(self) -> ir.Model:
        plain, signature = copy.copy(self.network), self.like.network.signature
        plain.correlate = plain_correlation
        model = trace(plain, signature.size)
        keep_outputs(model, [signature.result.name])
        whole = dataclasses.replace(signature, outputs=(signature.result,), cuts=(Cut("whole"),))
        set_signature(model.graph, whole)
        fold_batch_norm(model)  # as torch.onnx.export does by default
        return model

    def on(self, backend: BackendName) -> Peer:
        like, count, device = self.like.network, len(self.items), self.device
        precision: Precision = (
            "fp32" if like.precision == "fp32" else BACKENDS[backend].float_precision
        )
        folder = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        with open_compiler(
            backend, device=device, precision=precision, max_batch=count
        ) as compiler:
            described = dataclasses.replace(like, precision=precision, max_batch=count)
            builder = NetworkBuilder(
                self.like.job, described, backend, compiler, BuildOptions(folder)
            )
            bundle = builder.write_stages(folder, self._stages(half=precision == "fp16"))
        opened = open_backend(bundle, device=device, threads=self.threads)
        self.resources.enter_context(closing(opened))
        name = like.signature.result.name
        return Peer(
            lambda: opened.run(self.items, [like.signature.delivered]),
            lambda: np.stack([item[name] for item in opened.run(self.items, [name])]),
        )

    def _stages(self, *, half: bool) -> list[StageGraph]:
        model = self._traced.clone()
        if half:
            convert_to_half(model)
        use_pixels(model)
        [stage] = cut_into_stages(model, channels_last=False)
        if len(self.items) > 1:
            with_dynamic_batch(stage.model)
        return [stage]
