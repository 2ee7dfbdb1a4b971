import argparse
import functools
import random
import shutil
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from networks import narrow_network, released_states, save_checkpoint

from metafit.errors import CheckpointError
from metafit.models import checkpoint
from metafit.models.pfafn import Pfafn
from metafit.models.weight_files import read_weight_file

load_checkpoint = functools.partial(checkpoint.load_checkpoint, corners="aligned")


@pytest.fixture(scope="module")
def network():
    return narrow_network()


@pytest.fixture(scope="module")
def sha256(checkpoint_of):
    return load_checkpoint(checkpoint_of("pfafn")).sha256


@pytest.fixture
def states(network):
    return released_states(network)


def saved(folder, states, name="{}_model_final.pth", save=torch.save):
    for half, state in zip(("warp", "gen"), states, strict=True):
        save(state, folder / name.format(half))
    return folder


def assert_same_weights(loaded, network, rounded=lambda tensor: tensor):
    assert not loaded.training
    state = loaded.state_dict()
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            assert torch.equal(state[name], rounded(tensor)), name


def test_widths_and_weights_come_from_the_checkpoint(architecture, checkpoint_of):
    loaded = load_checkpoint(checkpoint_of(architecture)).network
    assert loaded.architecture == architecture
    assert_same_weights(loaded, narrow_network(architecture))


def test_a_path_may_be_a_string(checkpoint_of):
    folder = checkpoint_of("pfafn")
    assert load_checkpoint(str(folder)).sha256 == load_checkpoint(folder).sha256


def test_default_widths_have_the_published_parameter_counts():
    with torch.device("meta"):
        network = Pfafn()
    generator = sum(p.numel() for p in network.generator.parameters())
    assert generator == 43_899_968
    assert sum(p.numel() for p in network.parameters()) - generator == 29_304_416


def test_keys_and_shapes_are_the_published_ones(reference_data):
    with torch.device("meta"):
        states = released_states(Pfafn())
    for half, state in zip(("warp", "gen"), states, strict=True):
        lines = (reference_data / f"pfafn/{half}_keys.tsv").read_text().splitlines()
        shapes = {key: "x".join(map(str, value.shape)) or "scalar" for key, value in state.items()}
        assert shapes == dict(line.split("\t") for line in lines)


RESAVED = {
    "as it is": lambda state: state,
    "module prefix": lambda state: {f"module.{key}": value for key, value in state.items()},
    "under model": lambda state: {"model": state, "epoch": 3, "opt": argparse.Namespace(lr=1)},
    "under state_dict": lambda state: {"state_dict": state, "optimizer": {"state": {}}},
    "with a score": lambda state: {"net": state, "best": np.float64(0.3), "log": Path("runs")},
    "no batch counts": lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    "any prefix": lambda state: {f"netG.module.{key}": value for key, value in state.items()},
    "model prefix": lambda state: {"state_dict": {f"model.{k}": v for k, v in state.items()}},
    "prefix with no dot": lambda state: {f"G_{key}": value for key, value in state.items()},
    "compiled parts": lambda state: {k.replace(".", "._orig_mod.", 1): v for k, v in state.items()},
    "with arrays": lambda state: {
        "weights": state,
        "losses": [np.zeros(3), np.arange(2, dtype=np.uint8), np.array(["a"]), np.ones(1, bool)],
        "rng": np.random.RandomState(0).get_state(),
        "best": torch.tensor(torch.inf),
    },
    "with objects": lambda state: {
        "net": state,
        "arrays": [np.array([{}, None]), np.zeros(0)],
        "run": SimpleNamespace(began=datetime.now(), version=torch.__version__),
    },
    "others among them": lambda state: state | {"mean": np.ones(3), "adam": {0: torch.ones(1)}},
    "profiled": lambda state: (
        state
        | {key.rpartition(".")[0] + ".total_ops": torch.zeros(1) for key in state}
        | {"total_params": torch.zeros(1)}
    ),
    "beside its average": lambda state: {"ema": {k: 0 * v for k, v in state.items()}, "net": state},
    "double": lambda state: {key: value.double() for key, value in state.items()},
}


@pytest.mark.parametrize("form", RESAVED)
def test_resaved_checkpoints_load_and_keep_their_hash(form, tmp_path, states, sha256):
    loaded = load_checkpoint(saved(tmp_path, map(RESAVED[form], states)))
    assert loaded.sha256 == sha256


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


BOTH = {
    "side by side": lambda warp, gen: {"warp": warp, "gen": gen, "epoch": 3},
    "each wrapped": lambda warp, gen: {
        "G": {"state_dict": gen},
        "model": prefixed("module.", warp),
    },
    "as a tuple": lambda warp, gen: (gen, warp, 3),
    "merged": lambda warp, gen: warp | gen,
    "as Lightning": lambda warp, gen: {
        "state_dict": prefixed("warp_model.", warp)
        | prefixed("gen_model.", gen)
        | {"vgg.0.weight": torch.ones(1)}
    },
}


@pytest.mark.parametrize("form", BOTH)
def test_both_halves_in_one_file(form, tmp_path, states, network, caplog):
    torch.save(BOTH[form](*states), tmp_path / "best.pth.tar")
    assert_same_weights(load_checkpoint(tmp_path).network, network)
    assert ("vgg.0.weight" in caplog.text) == (form == "as Lightning")


def test_two_networks_in_one_file_are_not_guessed_at(tmp_path, states):
    torch.save({"old": states[0], "new": dict(states[0]), "gen": states[1]}, tmp_path / "all.pt")
    with pytest.raises(CheckpointError, match="more than one warp network, under old/ and new/"):
        load_checkpoint(tmp_path)


def test_an_onnx_file_is_named(tmp_path):
    stage = Path(__file__).parents[1] / "runtime/format_2/bundle/warp.onnx"
    for given in (stage, stage.parent, shutil.copy(stage, tmp_path / "model.pt")):
        with pytest.raises(CheckpointError, match="is an ONNX file, not a checkpoint"):
            load_checkpoint(given)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_named(tmp_path):
    torch.jit.trace(torch.nn.Conv2d(1, 1, 1), torch.ones(1, 1, 1)).save(tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="is TorchScript"):
        load_checkpoint(tmp_path)


def test_no_array_is_made_and_the_users_own_safe_globals_stay(tmp_path):
    class Impossible:
        def __reduce__(self):
            return np.ndarray, (-1,)

    torch.save({"weight": torch.ones(1), "array": Impossible()}, file := tmp_path / "a.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert list(read_weight_file(file).state) == ["weight"]
        assert argparse.Namespace in torch.serialization.get_safe_globals()


def test_other_weights_have_another_hash(tmp_path, sha256):
    other = load_checkpoint(save_checkpoint(narrow_network(seed=1), tmp_path))
    assert other.sha256 != sha256


@pytest.mark.parametrize("name", ["{}.safetensors", "{}_model_final.pth"])
def test_half_precision_safetensors(name, tmp_path, states, network):
    halves = [{key: value.half() for key, value in state.items()} for state in states]
    folder = saved(tmp_path, halves, name, safetensors.torch.save_file)
    assert_same_weights(load_checkpoint(folder).network, network, lambda t: t.half().float())


def test_tensors_tagged_for_a_gpu(tmp_path, states, network, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        saved(tmp_path, states)
    assert b"cuda:3" in (tmp_path / "gen_model_final.pth").read_bytes()
    assert_same_weights(load_checkpoint(tmp_path).network, network)


def test_a_training_folder_gives_its_newest_complete_student(tmp_path, states, network, caplog):
    states[0]["aflow_net.weight"] = torch.ones(4, 1, 3, 3)
    older = released_states(narrow_network(seed=1))
    saved(tmp_path, older, "PFAFN_{}_epoch_99.pth")
    saved(tmp_path, states, "PFAFN_{}_epoch_101.pth")
    saved(tmp_path, older, "PBAFN_{}_epoch_201.pth")
    torch.save(older[0], tmp_path / "PFAFN_warp_epoch_121.pth")
    assert_same_weights(load_checkpoint(tmp_path).network, network)
    assert "PFAFN_warp_epoch_101.pth and PFAFN_gen_epoch_101.pth" in caplog.text


def test_files_that_may_not_belong_together_are_not_guessed_at(tmp_path, states):
    torch.save(states[0], tmp_path / "PFAFN_warp_epoch_001.pth")
    torch.save(states[1], tmp_path / "PFAFN_gen_epoch_002.pth")
    with pytest.raises(CheckpointError, match="--warp and --gen"):
        load_checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match="--warp and --gen"):
        load_checkpoint(saved(tmp_path, states))


CHANGED = [
    (0, "cond_features.encoders.0.0.block.2.weight", torch.ones(8, 45, 3, 3), "teacher.*PBAFN"),
    (1, "model.model.0.weight", torch.ones(8, 8, 3, 3), "teacher.*PBAFN"),
    (0, "cond_features.encoders.0.0.block.2.weight", torch.ones(8, 16, 3, 3), "teacher.*PBAFN"),
    (0, "aflow_net.netMain.2.4.bias", torch.full([8], torch.nan), r"netMain\.2\.4\.bias has NaN"),
    (1, "model.model.2.block.1.running_var", -torch.ones(8), "negative variance"),
    (0, "aflow_net.netRefine.4.6.bias", None, r"netRefine\.4\.6\.bias is missing"),
    (1, "model.model.0.weight", None, r"model\.model\.0\.weight is missing"),
    (0, "cond_FPN.smooth.3.bias", torch.ones(5), r"smooth\.3\.bias has shape \[5\], not \[32\]"),
    (1, "model.model.6.bias", torch.ones(4), r"model\.model\.6\.bias does not belong"),
    (1, "model.extra.weight", torch.ones(4), r"model\.extra\.weight does not belong"),
]


@pytest.mark.parametrize(("half", "key", "value", "message"), CHANGED)
def test_other_or_broken_networks_are_refused(half, key, value, message, tmp_path, states):
    states[half][key] = value
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(saved(tmp_path, states))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>Quota exceeded", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"Not Found", "not a checkpoint"),
    ],
)
def test_what_a_failed_download_leaves_is_named(content, message, tmp_path, states):
    (saved(tmp_path, states) / "gen_model_final.pth").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"gen_model_final\.pth.*{message}"):
        load_checkpoint(tmp_path)


def test_a_file_cut_anywhere_is_refused(architecture, checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of(architecture), tmp_path / "cut")
    file = min(folder.iterdir())
    whole = file.read_bytes()
    for length in [len(whole) - 1, *random.Random(0).sample(range(1, len(whole)), 12)]:
        file.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="cut short"):
            load_checkpoint(folder)


SAVERS = {
    "zip": torch.save,
    "legacy": functools.partial(torch.save, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}
LARGE = "cond_FPN.smooth.3.weight"


@pytest.mark.parametrize("container", SAVERS)
def test_a_hole_in_a_file_is_refused(container, tmp_path, states):
    file = saved(tmp_path, states, save=SAVERS[container]) / "warp_model_final.pth"
    whole, values = file.read_bytes(), states[0][LARGE].numpy().tobytes()
    for start in random.Random(0).sample(range(len(values) - 4096), 3):
        at = whole.index(values) + start
        file.write_bytes(whole[:at] + bytes(4096) + whole[at + 4096 :])
        with pytest.raises(CheckpointError, match=r"warp_model_final\.pth is damaged"):
            load_checkpoint(tmp_path)


def test_one_flipped_bit_in_the_zip_format_is_refused(tmp_path, states):
    file = saved(tmp_path, states) / "warp_model_final.pth"
    content = bytearray(file.read_bytes())
    content[content.index(states[0][LARGE].numpy().tobytes())] ^= 1
    file.write_bytes(content)
    with pytest.raises(CheckpointError, match="fails its CRC"):
        load_checkpoint(tmp_path)


def test_a_file_saved_without_crcs_loads(tmp_path, states, network, request):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(False)
    assert_same_weights(load_checkpoint(saved(tmp_path, states)).network, network)


@pytest.mark.parametrize("pruned", [np.s_[3:9], np.s_[:, 16:], np.s_[:], np.s_[..., 1]], ids=str)
def test_pruning_is_no_hole(pruned, tmp_path, states):
    states[0][LARGE][pruned] = 0
    load_checkpoint(saved(tmp_path, states, save=SAVERS["legacy"]))


def test_a_newer_pickle_protocol_is_not_called_damage(tmp_path, states):
    torch.save(states[0], saved(tmp_path, states) / "warp_model_final.pth", pickle_protocol=4)
    with pytest.raises(CheckpointError, match="pickle protocol"):
        load_checkpoint(tmp_path)


def test_a_teacher_is_named_without_its_other_half(tmp_path, states):
    states[0]["cond_features.encoders.0.0.block.2.weight"] = torch.ones(8, 16, 3, 3)
    torch.save(states[0], tmp_path / "warp_viton.pth")
    for given in (tmp_path, tmp_path / "warp_viton.pth"):
        with pytest.raises(CheckpointError, match="teacher"):
            load_checkpoint(given)


@pytest.mark.parametrize("key", ["inp_encoder.0.weight", "model.model.1.model.1.weight"])
@pytest.mark.parametrize(("half", "name"), [(0, "warp network"), (1, "generator")])
def test_another_network_is_not_called_swapped(key, half, name, tmp_path, states):
    states[half] = {key: torch.ones(4, 3, 3, 3)}
    with pytest.raises(CheckpointError, match=f"holds another {name} than those.*{key}"):
        load_checkpoint(saved(tmp_path, states))


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_named(form, tmp_path, checkpoint_of):
    archive = Path(shutil.make_archive(tmp_path / "PFAFN", form, checkpoint_of("pfafn")))
    for given in (archive, tmp_path):
        with pytest.raises(CheckpointError, match=f"{archive.name} is an archive; unpack it"):
            load_checkpoint(given)
    shutil.unpack_archive(archive, tmp_path / "PFAFN")
    with pytest.raises(CheckpointError, match=r"no weights of its own; give \S+PFAFN$"):
        load_checkpoint(tmp_path)


def test_missing_swapped_and_lone_files(tmp_path, states):
    warp, gen = (saved(tmp_path, states) / f"{half}_model_final.pth" for half in ("warp", "gen"))
    with pytest.raises(CheckpointError, match="wrong way round"):
        load_checkpoint(gen, warp)
    with pytest.raises(CheckpointError, match="one half"):
        load_checkpoint(warp)
    with pytest.raises(CheckpointError, match="nowhere is missing"):
        load_checkpoint(tmp_path / "nowhere")
    gen.unlink()
    with pytest.raises(CheckpointError, match=r"no gen_model_final\.pth"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_loading_runs_no_code_from_the_file(zipped, tmp_path, states):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    file = saved(tmp_path, states) / "warp_model_final.pth"
    torch.save({"model": states[0], "x": Touches()}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(CheckpointError, match="needs Python code"):
        load_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()
    torch.load(file, weights_only=False)
    assert (tmp_path / "ran").exists()
