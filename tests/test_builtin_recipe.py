import shutil

import numpy as np
import pytest
import support
import torch

from metafit.models.checkpoint import load_checkpoint
from metafit.models.lite import PfafnLite
from metafit.plugins.torch_ops import plain_correlation
from tools.training import carry, data, fast
from tools.training.blend import BlendStage
from tools.training.recipe import save_weights, train
from tools.training.warp import WarpStage

if not shutil.which("g++"):
    support.lacking("g++")


def tiny_network():
    torch.manual_seed(0)
    return PfafnLite([8] * 5, [8] * 5, [carry.CHANNELS + 5, 8, 8, 8, 8])


def run(checkpoint, interrupt=None):
    network = tiny_network()
    stages = [
        WarpStage(network, 0, steps=2, batch=1),
        BlendStage(network, 0, steps=2, batch=1, carry_steps=4),
    ]
    if interrupt:
        index, stop = interrupt
        losses = stages[index].losses

        def interrupted(rng, step):
            if step == stop:
                raise InterruptedError
            return losses(rng, step)

        stages[index].losses = interrupted
    train(network, stages, checkpoint, every=1)
    return network


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(tmp_path_factory.mktemp("run") / "checkpoint.pt")


def test_a_resumed_run_equals_an_unbroken_one(trained, tmp_path):
    checkpoint = tmp_path / "checkpoint.pt"
    for interrupt in [(0, 1), (1, 0), (1, 1)]:
        with pytest.raises(InterruptedError):
            run(checkpoint, interrupt)
    torch.testing.assert_close(run(checkpoint).state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_training_moves_the_weights_but_not_the_carrying_path(trained):
    before, after = tiny_network().state_dict(), trained.state_dict()
    for name in ("person_encoder.levels.0.0.weight", "generator.down.1.conv.weight"):
        assert not torch.equal(before[name], after[name])
    fitted = carry.fit_carry(0, steps=4)[0]
    assert torch.equal(after["generator.down.0.conv.weight"][: carry.CHANNELS, :3], fitted)


def test_saved_weights_load_as_a_checkpoint(trained, tmp_path):
    save_weights(trained, tmp_path / "model.safetensors")
    loaded = load_checkpoint(tmp_path / "model.safetensors").network
    inputs = torch.rand(1, 7, 64, 64).split([3, 3, 1], 1)
    torch.testing.assert_close(loaded(*inputs), trained(*inputs), rtol=0, atol=5e-3)


def test_the_window_of_drawings_slides_over_all_of_them():
    rng = np.random.default_rng(0)
    batches = [data.drawing_numbers(rng, step, 8) for step in range(4000)]
    assert min(batches[-1]) > max(batches[1000])
    assert len({number for batch in batches for number in batch} & set(range(2000))) > 1980


@pytest.mark.parametrize("shape", [(2, 8, 5, 9), (1, 8, 2, 2)])
def test_the_training_correlation_equals_the_definition(shape):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for _ in range(2)]
    ours, plain = fast.correlation(*inputs), plain_correlation(*inputs)
    grad = torch.randn_like(plain)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (ours, plain)))


def test_the_training_generator_equals_the_network_s():
    generator = tiny_network().generator.eval()
    inputs = torch.randn(2, 7, 128, 96)
    colour, opacity = fast.generator_logits(generator, inputs).split([3, 1], 1)
    expected = generator(*inputs.split([3, 3, 1], 1))
    torch.testing.assert_close((colour.tanh(), opacity.sigmoid()), expected, rtol=0, atol=1e-3)
