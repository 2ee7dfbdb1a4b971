"""Model repositories, held to Triton's schema and executed from their configs, without Triton."""

import dataclasses
import shutil

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format
from networks import SIZE
from support import changed as with_changes
from support import lacking

from metafit import TryOn
from metafit.bundle import Bundle
from metafit.engines.triton import write_repository
from metafit.errors import BundleError, InputError

try:
    from tritonclient.grpc import model_config_pb2 as schema
    from tritonclient.utils import triton_to_np_dtype
except ImportError:
    lacking("tritonclient[grpc]")


def read_configs(repository):
    configs = {}
    for folder in filter(lambda path: path.is_dir(), repository.iterdir()):
        config = text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
        assert config.name == folder.name
        assert any((folder / "1").iterdir())
        configs[config.name] = config
    return configs


def hold_to_config(config, declared, arrays):
    assert {tensor.name for tensor in declared} == set(arrays)
    for tensor in declared:
        array, batched = arrays[tensor.name], config.max_batch_size > 0
        assert array.shape[batched:] == tuple(tensor.dims)
        assert len(array) <= max(config.max_batch_size, 1)
        assert array.dtype == triton_to_np_dtype(schema.DataType.Name(tensor.data_type)[5:])


def run_ensemble(repository, inputs):
    configs = read_configs(repository)
    ensemble, tensors = configs["tryon"], dict(inputs)
    hold_to_config(ensemble, ensemble.input, inputs)
    unread = set(inputs)
    for step in ensemble.ensemble_scheduling.step:
        config = configs[step.model_name]
        assert config.max_batch_size == ensemble.max_batch_size
        file = repository / step.model_name / str(step.model_version) / "model.onnx"
        session = onnxruntime.InferenceSession(file)
        assert (config.max_batch_size > 0) == isinstance(session.get_inputs()[0].shape[0], str)
        feed = {name: tensors[source] for name, source in step.input_map.items()}
        hold_to_config(config, config.input, feed)
        names = [output.name for output in session.get_outputs()]
        results = dict(zip(names, session.run(names, feed), strict=True))
        hold_to_config(config, config.output, results)
        tensors |= {target: results[name] for name, target in step.output_map.items()}
        unread = unread - set(step.input_map.values()) | set(step.output_map.values())
    outputs = {name: tensors[name] for name in unread}  # Triton allows no other unread tensor.
    hold_to_config(ensemble, ensemble.output, outputs)
    return outputs


@pytest.mark.parametrize("options", [{}, {"max_batch": 3}], ids=["single", "batched"])
def test_the_ensemble_gives_tryons_pixels(build, tmp_path, options):
    bundle = Bundle.open(build("pfafn", **options))
    write_repository(bundle, tmp_path / "models")
    rng = np.random.default_rng(0)
    people, garments = rng.integers(0, 256, (2, bundle.network.max_batch, *SIZE, 3), np.uint8)
    masks = np.zeros((len(people), *SIZE, 1), np.uint8)
    masks[:, 20:70, 10:50] = 255
    inputs = {"person_pixels": people, "garment_pixels": garments, "mask_pixels": masks}
    pictures = run_ensemble(tmp_path / "models", inputs)["picture"]
    with TryOn.load(bundle.folder, backend="onnxruntime") as model:
        for picture, person, garment, mask in zip(pictures, people, garments, masks, strict=True):
            expected = np.asarray(model(person, garment, mask[..., 0]), int)
            assert np.abs(picture - expected).max() <= 1
    batching = [c.HasField("dynamic_batching") for c in read_configs(tmp_path / "models").values()]
    assert sum(batching) == (4 if options else 0)


def relabelled(folder, **changes):
    bundle = Bundle.open(folder)
    return with_changes(bundle, **changes)


def test_engines_get_both_profiles_and_the_flag_that_loads_their_plugins(bundle, tmp_path, caplog):
    caplog.set_level("INFO")
    write_repository(
        relabelled(bundle, backend="tensorrt", native_plugins=True, max_batch=8), tmp_path
    )
    config = read_configs(tmp_path)["tryon_warp"]
    [instances] = config.instance_group
    assert (config.backend, config.max_batch_size) == ("tensorrt", 8)
    assert (instances.kind, instances.profile) == (instances.KIND_GPU, ["0", "1"])
    assert (tmp_path / "tryon_warp" / "1" / "model.plan").is_file()
    assert "--backend-config=tensorrt,version-compatible=true" in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_only_fp32_is_kept_off_the_tensor_cores(bundle, tmp_path, precision):
    write_repository(relabelled(bundle, backend="onnxruntime-cuda", precision=precision), tmp_path)
    accelerators = read_configs(tmp_path)["tryon_warp"].optimization.execution_accelerators
    settings = [dict(entry.parameters) for entry in accelerators.gpu_execution_accelerator]
    assert settings == ([{"use_tf32": "0"}] if precision == "fp32" else [])


@pytest.mark.parametrize(
    ("backend", "native"),
    [("tensorrt", False), ("tensorrt-rtx", True)],
)
def test_what_triton_cannot_load_itself_gets_the_python_model_alone(
    bundle, tmp_path, backend, native
):
    write_repository(relabelled(bundle, backend=backend, native_plugins=native), tmp_path)
    [config] = read_configs(tmp_path).values()
    [instances] = config.instance_group
    assert (config.name, config.backend, instances.kind) == (
        "tryon_photos",
        "python",
        instances.KIND_GPU,
    )
    assert instances.count == 4


def test_a_stage_name_cannot_leave_the_folder(bundle, tmp_path):
    stage = dataclasses.replace(Bundle.open(bundle).network.stages[0], name="x/../../outside")
    with pytest.raises(BundleError, match="damaged at the name"):
        write_repository(relabelled(bundle, stages=(stage,)), tmp_path / "models")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("theirs", ["resnet/config.pbtxt", "tryon/config.pbtxt", "tryon/2/"])
def test_only_an_unchanged_repository_of_ours_is_replaced(bundle, tmp_path, theirs):
    for _ in range(2):
        write_repository(Bundle.open(bundle), tmp_path)
    (tmp_path / theirs.rpartition("/")[0]).mkdir(exist_ok=True)
    if not theirs.endswith("/"):
        (tmp_path / theirs).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="would be lost"):
        write_repository(Bundle.open(bundle), tmp_path)
    assert contents(tmp_path) == before


def test_a_failed_write_leaves_the_old_repository(bundle, tmp_path, monkeypatch):
    write_repository(Bundle.open(bundle), tmp_path / "models")
    before = contents(tmp_path)

    def full_disk(source, target):
        raise OSError("no space left")

    monkeypatch.setattr(shutil, "copyfile", full_disk)
    with pytest.raises(OSError, match="no space"):
        write_repository(Bundle.open(bundle), tmp_path / "models")
    assert contents(tmp_path) == before
