"""A real Triton on loopback, from the wheel that `make test-slow` unpacks."""

import contextlib
import json
import os
import shutil
import site
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
from support import lacking

HOME = Path(sys.prefix) / "triton/pytriton/tritonserver"
SOURCE = Path(__file__).parents[1] / "src"
HEAD = "Inference-Header-Content-Length"  # of the JSON in front of the tensors' bytes
PATIENCE = 300  # seconds; only a hang should run into it


@contextlib.contextmanager
def running_triton(repository, *models, importable=True, source=SOURCE):
    """Yields a function from a model's name and its inputs to its output, or status and error."""
    if not HOME.exists():
        lacking("Triton, which `make test-slow` fetches")
    backends = shutil.copytree(
        HOME / "backends", repository.with_name("backends"), symlinks=True, dirs_exist_ok=True
    )
    stub = HOME / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info)
    Path(shutil.copy(stub, backends / "python")).chmod(0o755)
    (HOME / "bin/tritonserver").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        HOME / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backends}",
    ]
    command += [
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--allow-grpc=0",
        "--allow-metrics=0",
    ]
    command += ["--model-control-mode=explicit", *(f"--load-model={name}" for name in models)]
    paths = [str(source), *site.getsitepackages()]
    if not importable:  # Triton's own Python has NumPy.
        (bare := repository.with_name("bare")).mkdir()
        (bare / "numpy").symlink_to(Path(np.__file__).parent)
        paths = [str(bare)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PATH": "/usr/bin:/bin"}
    environment["LD_LIBRARY_PATH"] = str(HOME.parents[1] / "nvidia_pytriton.libs")
    log = repository.with_name("triton.log")
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}/v2", trust_env=False, timeout=PATIENCE
        ) as client,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not _is_ready(client):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(log.read_text())
                time.sleep(0.1)
            yield lambda model, **inputs: _infer(client, model, inputs)
        finally:
            server.terminate()


def _is_ready(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health/ready").is_success
    return False


def _infer(client, model, inputs):
    arrays = {
        name: np.frombuffer(x, np.uint8) if isinstance(x, bytes) else x
        for name, x in inputs.items()
    }
    tensors = [
        {"name": name, "datatype": "UINT8", "shape": x.shape}
        | {"parameters": {"binary_data_size": x.size}}
        for name, x in arrays.items()
    ]
    head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *(x.tobytes() for x in arrays.values())])
    headers = {HEAD: str(len(head)), "Accept-Encoding": "identity"}  # or Triton gzips the pixels
    answer = client.post(f"/models/{model}/infer", content=body, headers=headers)
    if answer.is_error:
        return answer.status_code, answer.json()["error"]
    length = int(answer.headers[HEAD])
    [output] = json.loads(answer.content[:length])["outputs"]
    return np.frombuffer(answer.content, np.uint8, offset=length).reshape(output["shape"])
