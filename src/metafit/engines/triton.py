"""A bundle as a model repository for Triton Inference Server."""

import json
import logging
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from metafit.backends import BACKENDS
from metafit.bundle import MANIFEST_FILE, Bundle
from metafit.bundle.manifest import Stage, TensorSpec
from metafit.errors import BundleError, InputError
from metafit.files import replacing_folder, sha256
from metafit.pipelines.model import processes_on_a_gpu
from metafit.pipelines.settings import Settings
from metafit.pipelines.table import dresses, pipeline_for

log = logging.getLogger(__name__)

_KEEP_SECONDS = 60  # a person's photo, for their next garment

RECEIPT_FILE = "metafit.sha256"
"""What was written, as `sha256sum` lists it. Triton looks only at a repository's folders."""


def write_repository(bundle: Bundle, folder: Path, instances: int | None = None) -> None:
    """Write a model for photos' files and, if Triton can load the stages, an ensemble of them.

    The first runs in `instances` processes on each GPU, or in all on a CPU.
    """
    manifest, network = bundle.manifest, bundle.network
    names = [bundle.job, *(stage.name for stage in network.stages), *network.tensors]
    if odd := next((name for name in names if not re.fullmatch(r"\w+", name, re.ASCII)), None):
        raise bundle.unusable(f"its manifest is damaged at the name {odd!r}")
    _check_replaceable(folder)
    engines, no_ensemble = BACKENDS[manifest.backend].builds_engines, _why_no_ensemble(bundle)
    no_pipeline = _why_no_pipeline(bundle)
    if no_ensemble and no_pipeline:
        raise BundleError(f"Triton cannot serve {bundle.folder}: {no_ensemble}, and {no_pipeline}")
    with replacing_folder(folder) as draft:
        if not no_pipeline:
            config = pipeline_config(bundle, instances, beside_ensemble=not no_ensemble)
            version = _add_model(draft / f"{bundle.job}_photos", config)
            shutil.copyfile(Path(__file__).with_name("triton_model.py"), version / "model.py")
            (version / "bundle").mkdir()
            for name in (MANIFEST_FILE, *manifest.files):
                shutil.copyfile(bundle.folder / name, version / "bundle" / name)
        if not no_ensemble:
            for stage in network.stages:
                version = _add_model(draft / model_name(bundle, stage), stage_config(bundle, stage))
                shutil.copyfile(
                    bundle.folder / stage.file, version / f"model.{'plan' if engines else 'onnx'}"
                )
            version = _add_model(draft / bundle.job, ensemble_config(bundle))
            (version / ".keep").touch()  # Triton needs the folder; git and S3 drop an empty one.
        _write_receipt(draft)

    command = ["tritonserver", f"--model-repository={folder.absolute()}"]
    if no_pipeline:
        log.warning("there is no model for photos, since %s", no_pipeline)
    if no_ensemble:
        log.info("there is no ensemble, since %s", no_ensemble)
    elif network.max_batch == 1:
        log.warning("this bundle takes one pair at a time; for batching, build with --max-batch 8")
    if engines and not no_ensemble:
        log.info("Triton must have TensorRT %s", manifest.libraries.get("tensorrt"))
        log.warning("on any model of GPU but %s, these engines may deadlock", manifest.gpu)
        command.append("--backend-config=tensorrt,version-compatible=true")  # Allows host code.
    log.info("serve it with: %s", shlex.join(command))


def _why_no_ensemble(bundle: Bundle) -> str | None:
    traits = BACKENDS[bundle.manifest.backend]
    if traits.triton is None:
        return "Triton cannot load engines of TensorRT-RTX itself"
    if traits.builds_engines and not bundle.manifest.native_plugins:
        return "it was built without --native-plugins"
    return None


def _why_no_pipeline(bundle: Bundle) -> str | None:
    try:
        pipeline_for(bundle).require_file_support(Settings(), bundle)
    except (BundleError, InputError) as error:
        return str(error)
    return None


def _check_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but an unchanged repository of ours."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; a model repository is a folder")
    receipt = folder / RECEIPT_FILE
    lines = receipt.read_text(errors="replace").splitlines() if receipt.is_file() else []
    written = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
    folders = {parent.as_posix() for name in written for parent in Path(name).parents}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_dir():
            ours = name in folders and not path.is_symlink()
        else:
            ours = path.is_file() and name in written and sha256(path) == written[name]
        if not ours and name != RECEIPT_FILE and "__pycache__" not in path.parts[-2:]:
            raise InputError(
                f"{folder} holds {name}, which metafit did not write as it is and would be lost; "
                "choose another -o, and copy the models from there"
            )


def _add_model(folder: Path, config: str) -> Path:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    return folder / "1"


def _write_receipt(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    lines = [f"{sha256(path)}  {path.relative_to(folder).as_posix()}\n" for path in files]
    (folder / RECEIPT_FILE).write_text("".join(lines))


Message = Mapping[str, Any]


class _Enum(str):
    """A protobuf enum's value, which is written without quotes."""


def model_name(bundle: Bundle, stage: Stage) -> str:
    return f"{bundle.job}_{stage.name}"


def pipeline_config(bundle: Bundle, instances: int | None = None, *, beside_ensemble: bool) -> str:
    """Configure the model for photos. Each input is a file's bytes, or a word's."""
    result, dims = pipeline_for(bundle).served_as
    uint8, usual = _Enum("TYPE_UINT8"), Settings()
    optional = dict.fromkeys(bundle.network.signature.photos, False)
    outputs = {result: dims}
    if dresses(bundle):
        optional |= dict.fromkeys(["mask", "mode", "format"], True)
        outputs["file"] = (-1,)
    parameters = {
        "ensemble": bundle.job if beside_ensemble else "",
        "fit": usual.fit,
        "max_side": str(usual.max_side),
        "old_clothes": "",
        "keep_seconds": str(_KEEP_SECONDS),
    }
    on_gpu = BACKENDS[bundle.manifest.backend].on_gpu
    kind = _Enum("KIND_GPU" if on_gpu else "KIND_CPU")
    instances = instances or (processes_on_a_gpu(bundle) if on_gpu else 1)
    return _text(
        {
            "name": f"{bundle.job}_photos",
            "backend": "python",
            "max_batch_size": 0,
            "input": [
                {"name": name, "data_type": uint8, "dims": (-1,), "optional": optional[name]}
                for name in optional
            ],
            "output": [
                {"name": name, "data_type": uint8, "dims": outputs[name]} for name in outputs
            ],
            "instance_group": {"kind": kind, "count": instances},
            "parameters": _map({name: {"string_value": text} for name, text in parameters.items()}),
        }
    )


def stage_config(bundle: Bundle, stage: Stage) -> str:
    network, traits = bundle.network, BACKENDS[bundle.manifest.backend]
    config = _signature(network.max_batch, model_name(bundle, stage), stage.inputs, stage.outputs)
    kind = _Enum("KIND_GPU" if traits.on_gpu else "KIND_CPU")
    instances: dict[str, Any] = {"kind": kind, "count": 1}
    config |= {"backend": traits.triton, "instance_group": instances}
    if network.max_batch > 1:
        config["dynamic_batching"] = {}  # It takes what is queued, and makes no request wait.
        if traits.builds_engines:
            instances["profile"] = ["0", "1"]  # Left out, it has only the first: batch 1.
    if traits.target == "cuda" and network.precision == "fp32":
        # For FP32 alone: it would keep FP16 convolutions off the tensor cores too.
        cuda = {"name": "cuda", "parameters": _map({"use_tf32": "0"})}
        config["optimization"] = {"execution_accelerators": {"gpu_execution_accelerator": cuda}}
    return _text(config)


def ensemble_config(bundle: Bundle) -> str:
    network = bundle.network
    inputs = [network.tensors[x.pixels] for x in network.signature.inputs]
    pixels, outputs = network.signature.result.pixels, network.signature.outputs
    results = [pixels] if pixels else [x.name for x in outputs if not x.hard_edged]
    config = _signature(
        network.max_batch, bundle.job, inputs, map(network.tensors.__getitem__, results)
    )
    # Triton refuses an ensemble tensor that nothing reads.
    used = {*results, *(spec.name for stage in network.stages for spec in stage.inputs)}
    steps = [
        {
            "model_name": model_name(bundle, stage),
            "model_version": 1,
            "input_map": _map({spec.name: spec.name for spec in stage.inputs}),
            "output_map": _map({s.name: s.name for s in stage.outputs if s.name in used}),
        }
        for stage in network.stages
    ]
    return _text(config | {"platform": "ensemble", "ensemble_scheduling": {"step": steps}})


def _signature(
    max_batch: int, name: str, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]
) -> dict[str, Any]:
    """Describe a model's tensors. To Triton, a fixed batch of 1 is part of the shape."""
    batched = max_batch > 1

    def tensor(spec: TensorSpec) -> Message:
        dims = spec.shape if batched else (1, *spec.shape)
        kind = spec.dtype.replace("float", "fp").upper()
        return {"name": spec.name, "data_type": _Enum(f"TYPE_{kind}"), "dims": dims}

    return {
        "name": name,
        "max_batch_size": max_batch if batched else 0,
        "input": list(map(tensor, inputs)),
        "output": list(map(tensor, outputs)),
    }


def _map(entries: Mapping[str, str | Message]) -> list[Message]:
    return [{"key": key, "value": value} for key, value in entries.items()]


def _text(message: Message) -> str:
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Message) -> Iterator[str]:
    """Write protobuf's text format. A list is a repeated field."""
    for name, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, Mapping):
                yield from (f"{name} {{", *(f"  {line}" for line in _lines(value)), "}")
            else:
                yield f"{name}: {value if isinstance(value, _Enum) else json.dumps(value)}"
