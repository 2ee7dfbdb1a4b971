"""The model for Triton's Python back end: photos' files in, the whole pipeline's result out.

`metafit-export triton` copies this file to model.py, beside the bundle. Tensors pass through
DLPack, since a Triton that was built for NumPy 1 misreads NumPy 2's arrays.
"""

import json
import os
import site
from pathlib import Path
from typing import Any

# Triton's interpreter may ignore PYTHONPATH, and would not follow an editable install from it.
for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
    site.addsitedir(folder)

import numpy as np  # noqa: E402
import triton_python_backend_utils as triton  # noqa: E402


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        """A bundle that fails its probe keeps the model from loading."""
        config = json.loads(args["model_config"])
        self._inputs = [tensor["name"] for tensor in config["input"]]
        self._output, self._absent = config["output"][0]["name"], ""
        parameters = {name: value["string_value"] for name, value in config["parameters"].items()}
        try:
            import metafit  # noqa: F401
        except ModuleNotFoundError as error:
            self._absent = f"{args['model_name']} needs metafit in Triton's Python: {error}"
            if not parameters["ensemble"]:
                raise RuntimeError(self._absent) from error
            triton.Logger.log_warn(self._absent)  # To fail would stop the ensemble's server too.
            return
        from metafit.machine import usable_cores
        from metafit.pipelines.photo_server import PhotoServer
        from metafit.pipelines.settings import Settings

        old_clothes = parameters["old_clothes"] or None
        instances = sum(group["count"] for group in config["instance_group"])
        self._answer = PhotoServer(
            Path(__file__).with_name("bundle"),
            int(args["model_instance_device_id"]),
            Settings(parameters["fit"], int(parameters["max_side"]), old_clothes=old_clothes),
            float(parameters["keep_seconds"]),
            max(1, usable_cores() // instances),
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        if self._absent:
            return _failure(self._absent, triton.TritonError.UNAVAILABLE)
        from metafit.errors import InputError, MetafitError

        tensors = {name: triton.get_input_tensor_by_name(request, name) for name in self._inputs}
        files = {name: np.from_dlpack(x).tobytes() for name, x in tensors.items() if x is not None}
        try:
            result = self._answer(files)
        except InputError as error:
            return _failure(f"{error.code}: {error}", triton.TritonError.INVALID_ARG)
        except MetafitError as error:
            return _failure(str(error), triton.TritonError.INTERNAL)
        name = "file" if "format" in files else self._output
        return triton.InferenceResponse([triton.Tensor.from_dlpack(name, result)])

    def finalize(self) -> None:
        if not self._absent:
            self._answer.model.close()


def _failure(message: str, code: Any) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(message, code))
