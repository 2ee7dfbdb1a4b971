"""What users have stored keeps opening. Add to these samples; never edit them."""

import hashlib

import torch
from networks import narrow_network, save_checkpoint

from metafit.bundle import Bundle
from metafit.manifest import Stage, TensorSpec
from metafit.models.checkpoint import load_checkpoint

FORMAT_1 = """{
  "format_version": 1, "architecture": "pfafn", "checkpoint_sha256": "af1d", "precision": "fp16",
  "size": [256, 192], "max_batch": 8, "backend": "tensorrt", "gpu": "sm_90 (NVIDIA H100)",
  "native_plugins": false,
  "stages": [{
    "name": "person", "file": "person.engine",
    "inputs": [
      {"name": "person_pixels", "dtype": "uint8", "shape": [256, 192, 3], "channels_last": false}
    ],
    "outputs": [
      {"name": "person_features_0", "dtype": "float16", "shape": [8, 6, 256], "channels_last": true}
    ]
  }],
  "files": {"person.engine": "EMPTY", "probe.npz": "EMPTY"},
  "libraries": {"metafit": "0.1.0", "tensorrt": "11.1.0"},
  "probe_floor_db": 50, "executed_at_build": true,
  "rebuild_command": "metafit-export build /weights --backend tensorrt -o /bundle"
}"""


def test_a_format_1_manifest_opens(tmp_path):
    (tmp_path / "manifest.json").write_text(FORMAT_1.replace("EMPTY", hashlib.sha256().hexdigest()))
    for name in ("person.engine", "probe.npz"):
        (tmp_path / name).touch()
    manifest = Bundle.open(tmp_path).manifest
    pixels = TensorSpec("person_pixels", "uint8", (256, 192, 3))
    features = TensorSpec("person_features_0", "float16", (8, 6, 256), channels_last=True)
    assert manifest.stages == (Stage("person", "person.engine", (pixels,), (features,)),)
    assert (manifest.size, manifest.max_batch, manifest.probe_floor_db) == ((256, 192), 8, 50)


def test_a_checkpoints_hash_is_the_one_in_stored_bundles_and_ranges(tmp_path):
    network = narrow_network()
    for number, (_, tensor) in enumerate(sorted(network.state_dict().items())):
        tensor.copy_(torch.tensor(number))
    assert load_checkpoint(save_checkpoint(network, tmp_path)).sha256[:16] == "ab288ad346be6db4"
