"""A bundle as a model repository for Triton Inference Server."""

import logging
import re
import shlex
import shutil
from pathlib import Path

from metafit.bundle import Bundle
from metafit.engines.triton_config import ENSEMBLE, ensemble_config, model_name, stage_config
from metafit.errors import BundleError, InputError
from metafit.files import replacing_folder, sha256

log = logging.getLogger(__name__)

RECEIPT_FILE = "metafit.sha256"
"""What was written, as `sha256sum` lists it. Triton looks only at a repository's folders."""


def write_repository(bundle: Bundle, folder: Path) -> None:
    """One model for each stage, and the ensemble `tryon` from pixels to `picture`."""
    manifest = bundle.manifest
    _check_servable(bundle)
    _check_replaceable(folder)
    model_file = "model.plan" if manifest.backend == "tensorrt" else "model.onnx"
    with replacing_folder(folder) as draft:
        for stage in manifest.stages:
            version = _add_model(draft / model_name(stage), stage_config(manifest, stage))
            shutil.copyfile(bundle.folder / stage.file, version / model_file)
        version = _add_model(draft / ENSEMBLE, ensemble_config(manifest))
        (version / ".keep").touch()  # Triton needs the folder; git and S3 drop an empty one.
        _write_receipt(draft)

    if manifest.max_batch == 1:
        log.warning("this bundle takes one pair at a time; for batching, build with --max-batch 8")
    command = ["tritonserver", f"--model-repository={folder.absolute()}"]
    if manifest.backend == "tensorrt":
        version_used = manifest.libraries.get("tensorrt")
        log.info("Triton must have TensorRT %s", version_used)
        log.warning("on any model of GPU but %s, these engines may deadlock", manifest.gpu)
        command.append("--backend-config=tensorrt,version-compatible=true")  # Allows host code.
    log.info("serve it with: %s", shlex.join(command))


def _check_servable(bundle: Bundle) -> None:
    manifest = bundle.manifest
    native = "metafit-export plugins -o FILE, then build --backend tensorrt --native-plugins FILE"
    if manifest.backend == "tensorrt-rtx":
        raise BundleError(f"Triton cannot load engines of TensorRT-RTX.\nRun: {native}")
    if manifest.backend == "tensorrt" and not manifest.native_plugins:
        raise BundleError(f"Triton cannot run this bundle's Python plugins.\nRun: {native}")
    names = [*(stage.name for stage in manifest.stages), *manifest.tensors]
    if odd := next((name for name in names if not re.fullmatch(r"\w+", name, re.ASCII)), None):
        raise bundle.unusable(f"its manifest is damaged at the name {odd!r}")


def _check_replaceable(folder: Path) -> None:
    """A repository is replaced whole, so it may hold nothing but what we wrote, unchanged."""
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
        if not ours and name != RECEIPT_FILE:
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
