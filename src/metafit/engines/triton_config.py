"""Triton's `config.pbtxt` for each stage, and for the ensemble that joins them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from metafit.manifest import Manifest, Stage, TensorSpec

ENSEMBLE = "tryon"
RESULT = "picture"

Message = Mapping[str, Any]


class _Enum(str):
    """Written without quotes."""


_TYPES = {"uint8": "UINT8", "int8": "INT8", "float16": "FP16", "float32": "FP32"}


def model_name(stage: Stage) -> str:
    return f"{ENSEMBLE}_{stage.name}"


def stage_config(manifest: Manifest, stage: Stage) -> str:
    config = _signature(manifest, model_name(stage), stage.inputs, stage.outputs)
    on_gpu = manifest.backend in ("tensorrt", "onnxruntime-cuda")
    instances: dict[str, Any] = {"kind": _Enum("KIND_GPU" if on_gpu else "KIND_CPU"), "count": 1}
    config["backend"] = "tensorrt" if manifest.backend == "tensorrt" else "onnxruntime"
    config["instance_group"] = instances
    if manifest.max_batch > 1:
        config["dynamic_batching"] = {}  # It takes what is queued, and makes no request wait.
        if manifest.backend == "tensorrt":
            instances["profile"] = ["0", "1"]  # Left out, it has only the first: batch 1.
    if manifest.backend == "onnxruntime-cuda" and manifest.precision == "fp32":
        # For FP32 alone: it would keep FP16 convolutions off the tensor cores too.
        cuda = {"name": "cuda", "parameters": _map({"use_tf32": "0"})}
        config["optimization"] = {"execution_accelerators": {"gpu_execution_accelerator": cuda}}
    return _text(config)


def ensemble_config(manifest: Manifest) -> str:
    read = {spec.name: spec for stage in manifest.stages for spec in stage.inputs}
    made = {spec.name for stage in manifest.stages for spec in stage.outputs}
    inputs = [spec for name, spec in read.items() if name not in made]
    config = _signature(manifest, ENSEMBLE, inputs, [manifest.tensors[RESULT]])
    used = {*read, RESULT}  # Triton refuses an ensemble tensor that nothing reads.
    steps = [
        {
            "model_name": model_name(stage),
            "model_version": 1,
            "input_map": _map({spec.name: spec.name for spec in stage.inputs}),
            "output_map": _map({s.name: s.name for s in stage.outputs if s.name in used}),
        }
        for stage in manifest.stages
    ]
    return _text(config | {"platform": "ensemble", "ensemble_scheduling": {"step": steps}})


def _signature(
    manifest: Manifest, name: str, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]
) -> dict[str, Any]:
    """Triton batches only along a dynamic axis; a fixed batch of 1 is part of the shape to it."""
    batched = manifest.max_batch > 1

    def tensor(spec: TensorSpec) -> Message:
        dims = spec.shape if batched else (1, *spec.shape)
        return {"name": spec.name, "data_type": _Enum(f"TYPE_{_TYPES[spec.dtype]}"), "dims": dims}

    return {
        "name": name,
        "max_batch_size": manifest.max_batch if batched else 0,
        "input": list(map(tensor, inputs)),
        "output": list(map(tensor, outputs)),
    }


def _map(entries: Mapping[str, str]) -> list[Message]:
    return [{"key": key, "value": value} for key, value in entries.items()]


def _text(message: Message) -> str:
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Message) -> Iterator[str]:
    """Protobuf's text format. A list is a repeated field."""
    for name, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, Mapping):
                yield from (f"{name} {{", *(f"  {line}" for line in _lines(value)), "}")
            else:
                yield f"{name}: {value if isinstance(value, _Enum) else json.dumps(value)}"
