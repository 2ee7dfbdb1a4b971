import os
import pickle
import random
import struct
import tracemalloc

import pytest
import torch
from outfit_networks import WIDTH, Persistent, narrow_pasta, random_weights, snapshot
from support import bundle_of

from metafit.errors import CheckpointError
from metafit.models.checkpoint import load_checkpoint, load_for_export, network_behind
from metafit.models.pasta import checks
from metafit.models.pasta.network import PastaGan
from metafit.models.weight_files import read_weight_file


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "network-snapshot-7.pkl").write_bytes(content)
        with narrow_pasta():
            return load_checkpoint(tmp_path).network

    return load


@pytest.mark.parametrize(("protocol", "clamp", "noise"), [(3, 256, True), (4, None, False)])
def test_it_loads_with_either_training_option(load, protocol, clamp, noise):
    saved = random_weights(PastaGan(WIDTH, noise=noise))
    loaded = load(snapshot(saved, protocol=protocol, clamp=clamp))
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert loaded.synthesis.b8.conv1.activation.clamp(torch.tensor(300.0)) == (clamp or 300)


def test_a_tensors_offset_and_strides_are_honoured(load):
    view = torch.randn(40, 40)[3:35, 5:37].T
    network = load(snapshot(edit=setting("mapping.embed", "_parameters", "weight", view)))
    assert network.mapping.embed.weight.equal(view)


def setting(path, *keys):
    def edit(modules):
        target = modules[path] if keys[0] in modules[path] else modules[path]["state"]
        for key in keys[:-2]:
            target = target[key]
        target[keys[-2]] = keys[-1]

    return edit


def inside_itself(modules):
    modules["mapping"]["state"]["_modules"]["again"] = Persistent(modules["mapping"])


class Command:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (setting("", "class_name", "GeneratorV18"), "holds a GeneratorV18, as the first PASTA-GAN"),
        (setting("synthesis.b8", "class_name", "Other"), "synthesis.b8 is Other, not Synthesis"),
        (setting("synthesis.b64.conv0", "up", 1), "b64.conv0 has up 1, not 2"),
        (setting("synthesis.b64.conv1", "conv_clamp", None), "has conv_clamp None, not 256"),
        (setting("mapping.fc0", "weight_gain", 0.5), "mapping.fc0 has weight_gain 0.5"),
        (setting("style_encoding.model.1.bn", "eps", 1e-3), "has eps 0.001"),
        (
            setting("synthesis.b8", "_buffers", "resample_filter", torch.ones(4, 4)),
            "another resample",
        ),
        (setting("mapping.fc0", "_parameters", "bias", None), "mapping.fc0.bias is missing"),
        (setting("mapping.fc0", "_parameters", "bias", torch.ones(3)), r"has shape \[3\]"),
        (setting("mapping.fc0", "_parameters", "extra", torch.ones(3)), "extra does not belong"),
        (setting("mapping.fc0", "_parameters", "bias", torch.ones(32) / 0), "NaN or infinite"),
        (setting("mapping", "_parameters", "w_avg", torch.ones(1).expand(10**9)), "damaged"),
        (setting("mapping", "_parameters", "w_avg", torch.ones(32).double()), "needs Python code"),
        (setting("mapping", "anything", Command()), r"needs Python code \(posix.mkdir\)"),
        (inside_itself, "damaged"),
    ],
)
def test_what_differs_is_named(load, edit, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=cause):
        load(snapshot(edit=edit))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html><title>Virus scan warning</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (pickle.dumps({"G": 1}, 3), "no snapshot"),
        (b"\x80\x03}r" + struct.pack("<I", 2**32 - 1) + b"B" + b"\xff" * 4, "cut short"),
        (b"\x80\x03})" + b"q\0h\0\x86" * 100 + b"Ns.", "damaged"),  # a key of 2¹⁰⁰ tuples
        (b"\x80\x03}N" + b"\x85" * 300_000 + b".", "damaged"),
    ],
    ids=range(6),
)
def test_other_files(load, content, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(content)


def test_a_changed_source_is_refused_by_name_unless_allowed(load, caplog, tmp_path):
    source = "@decorated\nclass ResBlock(Base):  # why\n    x = (1,\n)\nother = 2\ndef f(): pass"
    alike = "class ResBlock( Base ):\n\n# why not\n  x = (1,)\ndef f(): 1"
    assert checks.source_digests(source)["ResBlock"] == checks.source_digests(alike)["ResBlock"]
    assert checks.source_digests(source)["f"] != checks.source_digests(alike)["f"]
    with pytest.raises(CheckpointError, match=r"(?s)ResBlock, Spade_Conv2dLayer.*--allow-changed"):
        load(snapshot(edit=setting("", "module_src", source)))
    with narrow_pasta():
        with pytest.raises(CheckpointError, match="differs from the published code"):
            load_for_export([tmp_path], None, None)
        allowed, _ = load_for_export([tmp_path], None, None, allow_changed_source=True)
        assert "ResBlock, Spade_Conv2dLayer" in caplog.text
        built = bundle_of(tmp_path, corners="aligned", checkpoint_sha256=allowed.sha256)
        assert isinstance(network_behind(built, [tmp_path], "--checkpoint"), PastaGan)


def only_the_mapping(modules):
    modules[""]["state"]["_modules"] = {"mapping": Persistent(modules["mapping"])}
    for path in ("mapping.embed", "mapping.fc0"):
        modules[path]["state"]["_parameters"]["weight"] = torch.ones(2, 3)


@pytest.mark.parametrize("protocol", [3, 4])
def test_any_damage_gives_an_error_or_tensors_within_the_files_size(tmp_path, protocol):
    """The file is nearly all structure, so that the damage seldom falls on a weight."""
    whole, choose = snapshot(edit=only_the_mapping, protocol=protocol), random.Random(protocol)
    path, refused = tmp_path / "a.pkl", 0
    tracemalloc.start()
    for _ in range(600):
        content = bytearray(whole)
        for _ in range(choose.randint(1, 3)):
            at, other = choose.randrange(3, len(content)), choose.randrange(len(whole))
            piece = [choose.randbytes(1), b"\xff\xff\xff\x7f", b"", whole[other : other + 40]][
                at % 4
            ]
            content[at : at + choose.choice([len(piece), len(piece), 1, 0])] = piece
        path.write_bytes(content[: choose.randrange(9, len(whole))] if other % 9 == 0 else content)
        try:
            tensors = read_weight_file(path).state
            assert sum(tensor.nbytes for tensor in tensors.values()) <= len(content)
        except CheckpointError:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 300 < refused < 600
    assert peak < 20_000_000
