#!/usr/bin/env bash
# Builds a bundle with metafit installed from a git URL, then runs it from a wheel with no PyTorch.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv builder
builder/bin/pip install -q uv torch==2.13.0 "metafit[export,cpu,tensorrt-rtx] @ git+file://localhost$checkout"
builder/bin/metafit-export build --target cpu -o bundle
builder/bin/metafit-export build --target tensorrt --gpu sm_89 -o engines

# On the newest Python that we support, each GPU extra resolves, alone and beside export, to one
# ONNX Runtime, if it needs any, and one CUDA. This reads metadata alone, and leaves out TensorRT's
# libraries, which some versions fetch from NVIDIA.
printf 'tensorrt-cu%s-libs\n' 12 13 >excluded
for extra in {cuda,pytorch-cuda,tensorrt,tensorrt-rtx}{,-cu12}; do
    [[ $extra == *-cu12 ]] && cuda=12 other=13 || cuda=13 other=12
    [[ $extra == pytorch-* ]] && runtimes=0 || runtimes=1
    for extras in "$extra,serve" "export,$extra"; do
        echo "metafit[$extras] @ file://$checkout" |
            builder/bin/uv pip compile - -q --python builder --no-annotate --no-header \
                --python-version 3.13 --python-platform x86_64-manylinux_2_28 \
                --excludes excluded >resolved
        if [[ $(grep -c ^onnxruntime resolved) != "$runtimes" ]] ||
            ! grep -q "^cuda-bindings==$cuda" resolved || grep -q -e "-cu$other" resolved; then
            echo "[$extras] resolves to packages that clash:" && cat resolved && exit 1
        fi
    done
done

"${PYTHON:-python3}" -m venv runner
runner/bin/pip wheel -q --no-deps "git+file://localhost$checkout"
runner/bin/pip install -q "$(echo metafit-*.whl)[cpu]"
runner/bin/python - <<'PYTHON'
import importlib.resources
import importlib.util

import numpy as np
from PIL import Image

assert importlib.util.find_spec("torch") is None
for shipped in ("serve/page/index.html", "plugins/kernels/warp.cu", "images/garment_reader.onnx", "py.typed"):
    assert importlib.resources.files("metafit").joinpath(shipped).is_file(), shipped
with np.load("bundle/probe.npz") as probe:
    for role in ("person", "garment"):
        Image.fromarray(probe[f"{role}_pixels"]).save(f"{role}.png")
PYTHON
runner/bin/metafit-run --engine bundle --person person.png --garment garment.png -o tryon.png
runner/bin/pip install -q "$(echo metafit-*.whl)[video]"
PYTHONPATH=$checkout runner/bin/python - <<'PYTHON'
from itertools import islice

import av

from tools.drawing import poster

with av.open("clip.mp4", "w") as clip:
    stream = clip.add_stream("libx264", width=400, height=480)
    for frame in [*map(av.VideoFrame.from_image, islice(poster.swaying(50), 5)), None]:
        clip.mux(stream.encode(frame))
PYTHON
runner/bin/metafit-run --engine bundle --person clip.mp4 --garment garment.png -o tryon.mp4
runner/bin/metafit-export verify bundle
runner/bin/metafit-bench --engine bundle --runs 3
