"""`save_checkpoint`, and the stored format that it writes."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from networks import SIZE, narrow_network
from torch import nn

from metafit.bundle.measures import psnr
from metafit.errors import CheckpointError, InputError
from metafit.models.checkpoint import (
    load_checkpoint,
    load_for_export,
    save_checkpoint,
    unfold_norms,
)
from metafit.models.lite import PfafnLite

FORMAT_1 = Path(__file__).with_name("checkpoint_format_1")
KEY_HASHES = {
    "pfafn": "4b8ae83ceb40",
    "dmvton": "85c6e0c47270",
    "flowstyle": "b5b1fcafd430",
    "pfafn-lite": "22a4273e381d",
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new folder" / "shop.safetensors"


def assert_same_state(loaded, state):
    assert list(loaded.state_dict()) == list(state)
    for key, tensor in loaded.state_dict().items():
        assert torch.equal(tensor, state[key].to(tensor.dtype)), key


def probe_inputs(network, size=SIZE):
    return tuple(network.inputs(network.probe(size)).values())


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if "pfafn" in x else pytest.mark.slow) for x in KEY_HASHES]
)
def test_each_architecture_survives_bit_for_bit_and_the_build_asks_nothing(
    name, file, checkpoint_of, caplog
):
    original = load_checkpoint(checkpoint_of(name), corners="unaligned")
    network = original.network
    next(x for x in network.modules() if isinstance(x, nn.BatchNorm2d)).num_batches_tracked += 7
    save_checkpoint(network, str(file), size=SIZE)
    loaded, size = load_for_export([file.parent], None, None)
    assert (type(loaded.network), loaded.network.corners, size) == (
        type(network),
        "unaligned",
        SIZE,
    )
    assert_same_state(loaded.network, network.state_dict())
    assert loaded.sha256 == original.sha256
    pixels = network.probe(SIZE)
    assert np.array_equal(loaded.network.answer(pixels)["tryon"], network.answer(pixels)["tryon"])
    assert not caplog.messages
    with pytest.raises(InputError, match="saved with unaligned corners"):
        load_for_export([file], "aligned", None)
    with pytest.raises(InputError, match="96x64"):
        load_for_export([file], None, (256, 192))

    # The tensors' names are part of the format: renaming a layer takes a migration.
    keys = " ".join(sorted(safetensors.torch.load_file(file)))
    assert hashlib.sha256(keys.encode()).hexdigest()[:12] == KEY_HASHES[name]

    torch.save(network.state_dict(), file)
    assert load_checkpoint(file, corners="aligned").sha256 == original.sha256


def with_wrapped_parts(network):
    network.generator = nn.DataParallel(torch.compile(network.generator, backend="eager"))
    return network


@pytest.mark.parametrize(
    ("change", "rounding"),
    [
        (nn.DataParallel, torch.float32),
        (lambda net: torch.compile(nn.DataParallel(net), backend="eager"), torch.float32),
        (torch.optim.swa_utils.AveragedModel, torch.float32),
        (with_wrapped_parts, torch.float32),
        (lambda net: net.train().requires_grad_().double(), torch.float32),
        (lambda net: net.to(torch.half, memory_format=torch.channels_last), torch.half),
        (lambda net: net.bfloat16(), torch.bfloat16),
    ],
)
def test_it_is_saved_as_training_leaves_it(change, rounding, file):
    save_checkpoint(change(narrow_network("pfafn-lite")), file)
    expected = narrow_network("pfafn-lite").to(rounding).state_dict()
    assert_same_state(load_checkpoint(file).network, expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and PyTorch with CUDA")
def test_it_is_saved_from_a_gpu_and_stays_there(file):
    network = narrow_network().to("cuda", torch.half, memory_format=torch.channels_last)
    save_checkpoint(nn.DataParallel(network), file)
    assert all(x.is_cuda for x in network.parameters())
    assert_same_state(load_checkpoint(file).network, narrow_network().half().state_dict())


def test_tied_weights_and_a_stretch_of_zeros_are_saved(file):
    network = narrow_network("pfafn-lite")
    network.garment_encoder = network.person_encoder
    network.generator.output.weight.view(-1)[5:400] = 0  # In a bare file this looks like damage.
    save_checkpoint(network, file)
    assert_same_state(load_checkpoint(file).network, network.state_dict())


def test_an_exchanged_layer_is_not_lost_silently(file):
    network = narrow_network("pfafn-lite")
    network.generator.down[1].relu = nn.SiLU()
    save_checkpoint(network, file)
    with pytest.raises(CheckpointError, match=r"a SiLU as generator\.down\.1\.relu.*--network"):
        load_checkpoint(file)


def test_the_size_is_that_of_training_unless_it_is_given(file):
    def saved_size(network, **options):
        save_checkpoint(network, file, **options)
        return load_for_export([file], None, None)[1]

    network = narrow_network("pfafn-lite").requires_grad_()
    assert saved_size(network) == (256, 192)
    network(*probe_inputs(network))
    network.answer(network.probe((64, 64)))
    assert saved_size(network) == SIZE
    assert saved_size(load_checkpoint(file).network) == SIZE
    assert saved_size(network, size=(128, 96)) == (128, 96)
    with pytest.raises(InputError, match="multiples of 32"):
        saved_size(network, size=(100, 96))
    with pytest.raises(InputError, match="fix the size"):
        saved_size(narrow_network("flowstyle"), size=(128, 96))
    with pytest.raises(InputError, match="not a OrderedDict"):
        saved_size(network.state_dict())


def test_a_later_format_and_a_flipped_bit_are_named(file):
    save_checkpoint(narrow_network("pfafn-lite"), file)
    content = file.read_bytes()
    file.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    with pytest.raises(CheckpointError, match="is damaged: its tensors"):
        load_checkpoint(file)
    record = json.dumps({"format_version": 2, "size": "something new"})
    safetensors.torch.save_file({"new": torch.ones(1)}, file, {"metafit": record})
    with pytest.raises(CheckpointError, match=r"has checkpoint format 2.*upgrade metafit"):
        load_checkpoint(file)


class Dimmed(PfafnLite):
    def __init__(self, gain, **widths):
        super().__init__(**widths)
        self.gain, self.squash = gain, nn.Tanh()

    def blend_mask(self, opacity, warped_mask):
        return self.squash(self.gain * opacity)


def test_a_file_of_format_1_opens():
    loaded, size = load_for_export([FORMAT_1 / "own.safetensors"], None, None, network=Dimmed)
    assert (size, loaded.network.corners, loaded.old_clothes) == ((64, 64), "unaligned", "keep")
    made = loaded.network.answer(loaded.network.probe(size))["tryon"]
    assert psnr(made[:, ::8, ::8], np.load(FORMAT_1 / "own_tryon.npy")) > 80
    with pytest.raises(CheckpointError, match="--network shop:Dimmed"):
        load_checkpoint(FORMAT_1 / "own.safetensors")

    loaded, size = load_for_export([FORMAT_1 / "stock.safetensors"], None, None)
    assert (type(loaded.network), size, loaded.sha256[:12]) == (
        PfafnLite,
        (256, 192),
        "41018095b018",
    )


@pytest.mark.slow
def test_the_built_in_model_is_ready_to_train(file):
    frozen, network = load_checkpoint().network, load_checkpoint(trainable=True).network
    assert network.training
    assert all(x.requires_grad for x in network.parameters())
    assert not any(x.requires_grad for x in frozen.parameters())
    save_checkpoint(network, file)
    assert load_checkpoint(file).old_clothes == "keep"

    def close(a, b):
        return psnr(a["tryon"].numpy(), b["tryon"].numpy())

    with torch.no_grad():
        inputs = probe_inputs(network, (256, 192))
        expected = frozen(*inputs)
        assert close(network(*inputs), expected) > 60
        mirrored = [x.flip(2) for x in inputs]
        unfold_norms(network := load_checkpoint(trainable=True).network, *mirrored)
        assert network.training
        assert close(network.eval()(*inputs), expected) > 60
        assert close(network.train()(*mirrored), frozen(*mirrored)) > 60
        assert close(frozen.train()(*inputs), expected) < 25  # still folded
