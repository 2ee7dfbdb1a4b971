"""Checks that a snapshot holds the published PASTA-GAN++ generator, which metafit implements.

The authors' loader runs the source stored in the file, which may differ from what they published.
metafit runs none of it, so it compares the stored classes, settings and source text instead.
"""

import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from metafit.errors import CheckpointError
from metafit.models.network import WeightFile
from metafit.models.pasta import layers, synthesis

GENERATOR = "GeneratorFull_v20"

_CLASSES = {
    "": GENERATOR,
    "synthesis": "SynthesisNetworkFull_v18",
    "mapping": "MappingNetwork",
    "const_encoding": "ConstEncoderNetwork",
    "style_encoding": "StyleEncoderNetworkV18",
}
_FILTERED = re.compile("Conv2dLayer|SynthesisLayer|SynthesisBlock|ResBlock")

Expected = tuple[str, str, dict[str, Any]]
"""A module's path, its class and its settings."""


def require_generator(file: WeightFile) -> None:
    if (found := file.modules[""].class_name) != GENERATOR:
        raise CheckpointError(
            f"{file.path} holds a {found}, as the first PASTA-GAN's or StyleGAN2's snapshots do; "
            f"metafit runs the {GENERATOR} of PASTA-GAN++'s network-snapshot-004408.pkl"
        )


def clamps(file: WeightFile) -> bool:
    """Tell whether it was trained with `conv_clamp`, which all styled layers and heads share."""
    first = file.modules.get("synthesis.b8.conv1")
    return first is None or first.settings.get("conv_clamp") is not None


def require_settings(file: WeightFile, network: nn.Module) -> None:
    def refusal(path: str, fault: str) -> CheckpointError:
        return CheckpointError(f"{file.path} is not the published PASTA-GAN++: {path} {fault}")

    expected = list(expected_modules(network, 256 if clamps(file) else None))
    for path in sorted(file.modules.keys() - {path for path, _, _ in expected}):
        raise refusal(path, "does not belong in it")
    for path, class_name, settings in expected:
        if (module := file.modules.get(path)) is None or module.class_name != class_name:
            raise refusal(
                path, f"is {module.class_name if module else 'missing'}, not {class_name}"
            )
        for name, wanted in settings.items():
            found = module.settings.get(name, "missing")
            numbers = isinstance(found, float) and isinstance(wanted, float)
            if not (found == wanted or (numbers and math.isclose(found, wanted))):  # type: ignore[arg-type]
                raise refusal(path, f"has {name} {str(found)[:40]}, not {wanted}")
        taps = file.state.get(f"{path}.resample_filter", torch.empty(0))
        if _FILTERED.search(class_name) and not taps.equal(torch.tensor(layers.TAPS)):
            raise refusal(path, "has another resample_filter")


def expected_modules(network: nn.Module, clamp: int | None) -> Iterator[Expected]:
    """List the modules that the authors' snapshot has for this network."""
    norm = {"eps": 1e-5}
    yield "style_encoding.model.13", "AdaptiveAvgPool2d", {}
    for path, module in network.named_modules():
        fine = "texture" in path
        match module:
            case _ if path in _CLASSES:
                yield path, _CLASSES[path], {}
            case nn.Sequential() | nn.ModuleList():
                yield path, "Sequential", {}
            case nn.Linear():
                dense = path.removesuffix(".linear")
                yield from ((path, "Linear", {}), (dense, "Dense", {}))
                yield f"{dense}.bn", "InstanceNorm2d", norm
                yield f"{dense}.activation", "LeakyReLU", {"negative_slope": 0.01}
            case layers.Linear():
                rate, activation = (0.01, "lrelu") if path == "mapping.fc0" else (1, "linear")
                gains = {"weight_gain": rate * module.gain, "bias_gain": rate}
                yield path, "FullyConnectedLayer", {"activation": activation, **gains}
            case layers.Conv():
                yield path, "Spade_" * ("spade_b" in path) + "Conv2dLayer", _conv(path, module)
            case layers.Styled():
                own = {"up": 1 + module.up, "use_noise": module.noise, "conv_clamp": clamp}
                usual = {"activation": "lrelu", "act_gain": layers.ROOT_2, "padding": 1}
                yield path, "SynthesisLayer", own | usual
            case layers.Head():
                settings = {"weight_gain": module.gain, "conv_clamp": clamp}
                yield path, f"ToRGBLayerFull_v1_v{4 if fine else 5}", settings
            case synthesis.Block():
                yield path, f"SynthesisBlockFull_v1_v{4 if fine else 6}", {"architecture": "skip"}
            case layers.Residual():
                yield path, "ResBlock", {}
            case layers.SpadeBlock():
                yield path, "Spade_ResBlockV4_512", {}
            case layers.Spade():
                yield from ((path, "Spade_Norm_Block", {}), (f"{path}.conv_mlp_act", "ReLU", {}))
                yield f"{path}.param_free_norm", "InstanceNorm2d", norm


def _conv(path: str, conv: layers.Conv) -> dict[str, Any]:
    relu = "spade_b" in path or ("spade_encoder" in path and not path.endswith("skip"))
    return {
        "activation": "relu" if relu else "linear",
        "act_gain": layers.ROOT_2 if relu else 1,
        "up": 1,
        "down": 1 + conv.down,
        "padding": conv.padding,
        "weight_gain": conv.gain,
        "conv_clamp": None,
    }


def changed_definitions(file: WeightFile) -> list[str]:
    """Name the classes and functions whose source in the snapshot is not the published one."""
    table = Path(__file__).with_name("source_digests.tsv").read_text()
    found = source_digests(file.modules[""].source)
    published = (line.split("\t") for line in table.splitlines())
    return [name for name, digest in published if found and found.get(name) != digest]


def source_digests(source: str) -> dict[str, str]:
    """Hash each top-level class and function, without its comments and white space."""
    blocks: dict[str, list[str]] = {}
    block: list[str] = []
    for line in (line.partition("#")[0] for line in source.splitlines()):
        if re.match(r"[^\s)]", line):
            block = []
            if opening := re.match(r"(?:class|def)\s+(\w+)", line):
                blocks[opening[1]] = block
        block += line.split()
    return {
        name: hashlib.sha256("".join(words).encode(errors="replace")).hexdigest()[:16]
        for name, words in blocks.items()
    }
