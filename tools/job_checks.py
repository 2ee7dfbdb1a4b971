"""The GPU report's checks: FP16 pictures against FP32 ones, and one request to the server."""

import argparse
import io
import re
import subprocess
import sys
import uuid
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from PIL import Image

from metafit.bundle.measures import PSNR, psnr
from tools.gpu_report import command


def compare(pictures: Path, references: Path, spared: float = 0) -> bool:
    """Hold the pictures of one run of metafit-run to those of another."""
    names = sorted({file.name for run in (pictures, references) for file in run.glob("*.png")})
    passed = [_agrees(n, (pictures / n).read_bytes(), references / n, spared) for n in names]
    return bool(passed) and all(passed)


def compare_composites(pictures: Path, references: Path) -> bool:
    """Compare full-size pictures, less the 2% of their pixels that differ most.

    The composite thresholds the network's masks, so the least rounding can move a hem by a row.
    """
    print("without the 2% of pixels that differ most:")
    return compare(pictures, references, 0.02)


def request(bundle: Path, person: Path, garment: Path, reference: Path) -> bool:
    """Start metafit-serve on a free port of this machine, and hold its answer to `reference`."""
    serve = command("serve", "--engine", bundle, "--host", "127.0.0.1", "--port", "0")
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if ready := re.search(r"serving on http://127\.0\.0\.1:(\d+)", line):
                    status, answer = _post(int(ready[1]), person=person, garment=garment)
                    print(f"POST /tryon: {status}, {len(answer):,} bytes")
                    return status == 200 and _agrees("beside metafit-run's", answer, reference)
        finally:
            server.terminate()
            print(server.stderr.read(), end="")
    return False


def _post(port: int, **files: Path) -> tuple[int, bytes]:
    boundary, body = uuid.uuid4().hex, b""
    for name, file in files.items():
        header = f'Content-Disposition: form-data; name="{name}"; filename="{name}"'
        body += f"--{boundary}\r\n{header}\r\n\r\n".encode() + file.read_bytes() + b"\r\n"
    form = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/tryon", body + f"--{boundary}--\r\n".encode(), form)
        response = connection.getresponse()
        return response.status, response.read()


def _agrees(name: str, content: bytes, reference: Path, spared: float = 0) -> bool:
    picture, expected = (np.asarray(Image.open(file)) for file in (io.BytesIO(content), reference))
    levels = np.abs(picture.astype(int) - expected).max(2)
    apart = np.quantile(levels, 1 - spared, method="higher")
    score = psnr(picture[levels <= apart], expected[levels <= apart], peak=255)
    floor = PSNR.floors["fp16"]
    verdict = "" if score >= floor else f": FAILED, under {floor} dB"
    size = "{}x{}".format(*picture.shape)
    print(f"{name}  {size}  {score:5.1f} dB, levels at most {apart} apart{verdict}")
    return score >= floor


if __name__ == "__main__":
    checks = {"compare": compare, "composites": compare_composites, "request": request}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("paths", type=Path, nargs="+", help="that function's arguments")
    options = parser.parse_args()
    sys.exit(not checks[options.check](*options.paths))
