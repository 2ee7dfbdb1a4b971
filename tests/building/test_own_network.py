"""A subclass from a module outside the package: loaded, built, verified and benchmarked."""

import re
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from drawn_photos import scene, shirt
from networks import SIZE, narrow_network
from PIL import Image
from support import lacking

from metafit import TryOn
from metafit.building.build import build
from metafit.bundle.measures import psnr
from metafit.cli import bench, export, run
from metafit.errors import BackendError, BuildError, CheckpointError, InputError
from metafit.export.trace import trace
from metafit.models.checkpoint import load_checkpoint, save_checkpoint
from metafit.models.generator import ResidualGenerator
from metafit.models.own_classes import import_class

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield tmp_path
    sys.modules.pop("my_shop", None)


@pytest.fixture
def shop(folder):
    shutil.copy(Path(__file__).with_name("shop_network.py"), "my_shop.py")
    import_class("my_shop:Tinted")
    return sys.modules["my_shop"]


@pytest.fixture
def tinted(shop):
    """The network that is saved as shop.safetensors."""
    torch.manual_seed(0)
    network = shop.Tinted(*shop.WIDTHS, strength=0.3).eval()
    network.load_state_dict(narrow_network("pfafn-lite").state_dict(), strict=False)
    network.order.copy_(torch.tensor([1, 2, 0]))
    save_checkpoint(network, "shop.safetensors", size=SIZE)
    return network


def picture(network):
    return network.answer(network.probe(SIZE))["tryon"]


@pytest.mark.parametrize("name", ["my_shop:Tinted", "./my_shop.py:Tinted"])
def test_it_is_made_again_with_its_arguments(name, tinted):
    del sys.modules["my_shop"]
    loaded = load_checkpoint("shop.safetensors", network=name).network
    assert loaded.strength == 0.3
    assert (picture(loaded) == picture(tinted)).all()


def test_a_file_names_its_class_but_never_imports_it(tinted, capsys):
    del sys.modules["my_shop"]
    assert export.main(["build", "shop.safetensors", "-o", "bundle"]) == 1
    assert capsys.readouterr().err.endswith("give --network my_shop:Tinted\n")
    assert "my_shop" not in sys.modules


def test_tuning_starts_from_the_authors_files_at_their_widths(shop, checkpoint_of, caplog):
    released = checkpoint_of("pfafn")
    with pytest.raises(CheckpointError, match="does not fit Gained: gain is missing"):
        load_checkpoint(released, network=shop.Gained)
    network = load_checkpoint(released, network=shop.Gained, trainable=True).network
    assert "left as initialised: gain\n" in caplog.text
    assert network.gain.requires_grad
    assert (picture(network.eval()) == picture(narrow_network())).all()

    save_checkpoint(network, "tuned.safetensors")
    torch.save({"model": network.state_dict()}, "tuned.pt")
    for file in ("tuned.safetensors", "tuned.pt"):
        again = load_checkpoint(file, network=shop.Gained, corners="aligned").network
        assert type(again.generator) is ResidualGenerator
        assert (picture(again) == picture(network)).all()
    with pytest.raises(CheckpointError, match=r"gain does not belong in it.\s.*--network"):
        load_checkpoint("tuned.pt", corners="aligned")


def test_tuning_keeps_what_fits_when_parts_are_exchanged(shop, checkpoint_of, caplog):
    network = load_checkpoint(
        checkpoint_of("pfafn"), network=shop.Repainted, trainable=True
    ).network
    kept = narrow_network().flow[0].match.offset.bias
    assert torch.equal(network.flow[0].match.offset.bias, kept)
    assert (
        "initialised: flow.0.match.offset.weight, generator.weight, generator.bias" in caplog.text
    )
    assert "Repainted has no place for flow.0.match.offset.weight, generator." in caplog.text
    save_checkpoint(network, "tuned.safetensors")
    again = load_checkpoint("tuned.safetensors", network=shop.Repainted).network
    assert torch.equal(again.generator.weight, network.generator.weight)
    with pytest.raises(CheckpointError, match=r"a place for only .* \*\*widths"):
        load_checkpoint(network=shop.Siamese, trainable=True)


def test_ties_and_corners_of_the_constructor_hold(shop, checkpoint_of):
    torch.save(shop.Siamese().state_dict(), "tied.pt")
    loaded = load_checkpoint("tied.pt", network=shop.Siamese).network
    assert loaded.garment_encoder is loaded.person_encoder
    assert loaded.corners == "unaligned"
    with pytest.raises(CheckpointError, match=r"ties person_encoder\.levels\.0\.0\.weight"):
        load_checkpoint(checkpoint_of("pfafn-lite"), network=shop.Siamese)


def test_an_argument_that_is_no_plain_value_needs_shaped_like(shop):
    config = Namespace(widths=(8,) * 5)
    save_checkpoint(shop.Configured(config), "a.safetensors")
    with pytest.raises(CheckpointError, match=r"its argument 0 .* not saved.*shaped_like"):
        load_checkpoint("a.safetensors", network=shop.Configured)
    shop.Configured.shaped_like = classmethod(lambda cls, state: cls(config))
    assert (
        type(load_checkpoint("a.safetensors", network=shop.Configured).network) is shop.Configured
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("my_shop", "takes MODULE:CLASS"),
        ("nowhere.shop:Tinted", "there is no module nowhere.shop in"),
        ("nowhere.py:Tinted", "nowhere.py is missing"),
        ("v2/my_shop.py:Tinted", "already has a module my_shop.*rename v2/my_shop.py"),
        ("my_shop:Tinte", r"my_shop\.py has no Tinte; its networks are Tinted, Gained"),
        ("my_shop:WIDTHS", "is not a subclass"),
        ("torch.nn:Conv2d", "is not a subclass"),
        ("needy:Net", "importing needy failed with ModuleNotFoundError.*'not_installed'"),
        ("script:Net", "importing script failed with SystemExit"),
        ("my_shop:Gained", "cannot make a Gained for shop.safetensors.*argument"),
        ("my_shop:Siamese", r"does not fit Siamese: retouch\.0\.bias does not belong"),
    ],
)
def test_a_wrong_module_or_class_is_named(name, cause, shop, capsys, request):
    if name.endswith(("Gained", "Siamese")):  # The others fail before the file is read.
        request.getfixturevalue("tinted")
    Path("v2").mkdir()
    shutil.copy("my_shop.py", "v2")
    Path("needy.py").write_text("import not_installed")
    Path("script.py").write_text("raise SystemExit(2)")
    assert export.main(["build", "shop.safetensors", "--network", name, "-o", "bundle"]) == 1
    assert re.search(cause, capsys.readouterr().err)
    assert not Path("bundle").exists()


@pytest.mark.parametrize("command", ["build", "onnx"])
def test_a_forward_that_returns_no_dict_is_named(command, shop, capsys):
    save_checkpoint(shop.Bare(*shop.WIDTHS), "bare.safetensors", size=SIZE)
    assert export.main([command, "bare.safetensors", "--network=my_shop:Bare", "-o", "out"]) == 1
    assert "Bare.forward must return a dict" in capsys.readouterr().err


@pytest.mark.slow
def test_what_stops_the_exporter_is_named(shop):
    with pytest.raises(BuildError, match=r"cannot export Branching to ONNX: .*data-dependent"):
        trace(shop.Branching(*shop.WIDTHS).eval(), SIZE)


@pytest.mark.slow
def test_the_bundle_is_the_subclass_and_runs_without_it(tinted, quick_traces, capsys):
    built = build("shop.safetensors", output="bundle", network=type(tinted), target="cpu")
    assert "--network my_shop:Tinted" in built.bundle.manifest.rebuild_command
    own = ["shop.safetensors", "--network=my_shop:Tinted"]
    assert export.main(["verify", "bundle", "--checkpoint", *own]) == 0

    Path("my_shop.py").unlink()
    del sys.modules["my_shop"]
    with TryOn.load("bundle") as model:
        made = model.trace(*tinted.probe(SIZE).values()).tryon
    assert psnr(made, picture(tinted)) > 80 > 40 > psnr(made, picture(narrow_network("pfafn-lite")))
    with pytest.raises(InputError, match="precision must be fp32 or"):
        build(output="other", precision="half")


@pytest.mark.slow
def test_it_goes_through_int8_and_a_benchmark(tinted, quick_traces, capsys):
    for role, draw in (("people", scene), ("shirts", shirt)):
        Path(role).mkdir()
        for turn in range(10):
            draw().rotate(turn, fillcolor="white").save(f"{role}/{turn}.png")
    photos = {"person": "people", "garment": "shirts", "min_psnr": 25}
    options = {"network": "my_shop:Tinted", "target": "cpu", "precision": "int8", **photos}
    assert build("shop.safetensors", output="int8", **options).review
    assert b"QuantizeLinear" in Path("int8/generate.onnx").read_bytes()
    own = ["shop.safetensors", "--network=my_shop:Tinted"]
    assert bench.main(["--engine=int8", "--runs=1", "--compare", *own]) == 0
    assert "not run" not in (table := capsys.readouterr().out)
    assert "PyTorch, eager" in table


@pytest.mark.slow
def test_it_becomes_fp16_engines_with_our_plugins(tinted, quick_traces):
    options = {"network": type(tinted), "backend": "tensorrt-rtx", "gpu": "sm_89"}
    try:
        built = build("shop.safetensors", output="engines", **options)
    except BackendError as error:
        lacking(f"TensorRT-RTX ({error})")
    assert built.bundle.network.precision == "fp16"
    assert b"Correlation" in Path("engines/warp.engine").read_bytes()


@pytest.mark.slow
def test_the_manuals_example(folder):
    page = (ROOT / "docs/own-network.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(code)
    Path("tools").symlink_to(ROOT / "tools")
    scene().save("me.jpg")
    shirt().save("shirt.jpg")
    for line in re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
        else:
            assert {"metafit-export": export, "metafit-run": run}[program].main(words) == 0
    assert Image.open("out.png").size
    assert load_checkpoint("shop.safetensors", network="shop_net:ShopNet").network.sharpness != 1
    del sys.modules["shop_net"]
