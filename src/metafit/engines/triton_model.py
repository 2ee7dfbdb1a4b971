"""The model for Triton's Python back end: photos' files in, the whole pipeline's result out.

`metafit-export triton` copies this file to model.py, beside the bundle. Tensors pass through
DLPack, since a Triton that was built for NumPy 1 misreads NumPy 2's arrays.
"""

import json
import os
import site
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# Triton's interpreter may ignore PYTHONPATH, and would not follow an editable install from it.
for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
    site.addsitedir(folder)

import numpy as np  # noqa: E402
import triton_python_backend_utils as triton  # noqa: E402

Files = Mapping[str, bytes]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        """A bundle that fails its probe keeps the model from loading."""
        config = json.loads(args["model_config"])
        self._inputs = [tensor["name"] for tensor in config["input"]]
        self._output, self._absent = config["output"][0]["name"], ""
        settings = {name: value["string_value"] for name, value in config["parameters"].items()}
        bundle = Path(__file__).with_name("bundle")
        try:
            import metafit  # noqa: F401
        except ModuleNotFoundError as error:
            self._absent = f"{args['model_name']} needs metafit in Triton's Python: {error}"
            if not settings["ensemble"]:
                raise RuntimeError(self._absent) from error
            triton.Logger.log_warn(self._absent)  # To fail would stop the ensemble's server too.
            return
        self._open(bundle, int(args["model_instance_device_id"]), settings)

    def _open(self, bundle: Path, device: int, settings: Mapping[str, str]) -> None:
        from metafit import BodyParser, EncodingCache, JointFinder, TryOn
        from metafit.pipelines.cache import PhotoCache
        from metafit.pipelines.skeletons import keypoints_json

        self._answer: Callable[[Files], Any]
        self._model: Any
        if self._output == "labels":
            self._model = BodyParser.load(bundle, device=device)
            self._answer = lambda files: self._model(files["person"])
        elif self._output == "keypoints":
            self._model = JointFinder.load(bundle, device=device)
            self._answer = lambda files: np.frombuffer(
                keypoints_json(self._model(files["person"])), np.uint8
            )
        else:
            fit: Any = settings["fit"]
            self._model = TryOn.load(
                bundle, device=device, fit=fit, max_side=int(settings["max_side"])
            )
            self._photos, self._encodings = PhotoCache(self._model), EncodingCache(self._model)
            self._answer = self._dress

    def _dress(self, files: Files) -> Any:
        mode: Any = files.get("mode", b"").decode(errors="replace") or None
        outfit = (files[name] for name in ("garment", "mask") if name in files)
        pair = self._photos.person(files["person"]), self._photos.garment(*outfit, mode=mode)
        return self._encodings.batch([pair])[0]

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        if self._absent:
            return _failure(self._absent, triton.TritonError.UNAVAILABLE)
        from metafit.errors import InputError, MetafitError

        tensors = {name: triton.get_input_tensor_by_name(request, name) for name in self._inputs}
        files = {name: np.from_dlpack(x).tobytes() for name, x in tensors.items() if x is not None}
        try:
            result = np.array(self._answer(files), order="C")
        except InputError as error:
            return _failure(f"{error.code}: {error}", triton.TritonError.INVALID_ARG)
        except MetafitError as error:
            return _failure(str(error), triton.TritonError.INTERNAL)
        return triton.InferenceResponse([triton.Tensor.from_dlpack(self._output, result)])

    def finalize(self) -> None:
        if not self._absent:
            self._model.close()


def _failure(message: str, code: Any) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(message, code))
