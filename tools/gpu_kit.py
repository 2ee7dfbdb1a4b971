"""Pack what the GPU report needs on a machine that has PyTorch and ONNX, but no network.

The kit holds a few small wheels, Google's pose networks and, if the reference data is here, five
photos and the seeded checkpoint's script. The report uses it without installing anything.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tomllib
import zipfile

from metafit.models.blazepose import pose_files
from tools import job_inputs
from tools.gpu_report import CHECKOUT, KIT, POSE_FILE, wheel_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        nargs="+",
        default=["3.11", "3.12", "3.13"],
        metavar="VERSION",
        help="that machine's (default: 3.11 3.12 3.13)",
    )
    parser.add_argument("--machine", default=platform.machine(), help="x86_64 or aarch64")
    options = parser.parse_args()
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    names = "cachetools", "isal", "msgspec"
    small = [line for line in project["dependencies"] if line.startswith(names)]
    small += [*project["optional-dependencies"]["serve"], "flatbuffers"]
    for version in options.python:
        shutil.rmtree(wheel_folder(version), ignore_errors=True)
        download = [sys.executable, "-P", "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        download += [f"--python-version={version}", f"--dest={wheel_folder(version)}"]
        download += [f"--platform=manylinux{n}_{options.machine}" for n in ("2014", "_2_28")]
        subprocess.run([*download, *small], check=True)
        subprocess.run([*download, "--no-deps", "tflite"], check=True)  # without another NumPy
    with zipfile.ZipFile(POSE_FILE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in pose_files().items():
            archive.writestr(name, content)
    if (data := job_inputs.reference_data()) not in (None, job_inputs.IN_KIT):
        for name in job_inputs.REFERENCE_FILES:
            (job_inputs.IN_KIT / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(data / name, job_inputs.IN_KIT / name)
    size = sum(file.stat().st_size for file in KIT.rglob("*"))
    print(f"wrote {KIT.relative_to(CHECKOUT)}, {size / 2**20:.0f} MiB; copy it with the checkout")


if __name__ == "__main__":
    main()
