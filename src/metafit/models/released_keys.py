"""Where each layer of `Pfafn` stands in the authors' checkpoints."""

from collections.abc import Iterator
from itertools import count, product

from metafit.models.network import LEVELS

Names = Iterator[tuple[str, str]]


def warp_layers() -> Names:
    """Pairs of the authors' layer name and ours, for the warp network's file."""
    sides = (("cond", "person_encoder"), ("image", "garment_encoder"))
    for (side, encoder), level in product(sides, range(LEVELS)):
        yield f"{side}_FPN.adaptive.{level}", f"{encoder}.lateral.{level}"
        yield f"{side}_FPN.smooth.{level}", f"{encoder}.smooth.{level}"
        theirs, ours = f"{side}_features.encoders.{level}", f"{encoder}.levels.{level}"
        yield f"{theirs}.0.block.0", f"{ours}.0.norm"
        yield f"{theirs}.0.block.2", f"{ours}.0.conv"
        layers = {0: "first.norm", 2: "first.conv", 3: "second.norm", 5: "second.conv"}
        for block, (position, layer) in product((1, 2), layers.items()):
            yield f"{theirs}.{block}.block.{position}", f"{ours}.{block}.{layer}"

    heads = (("netMain", "match"), ("netRefine", "refine"))
    layers = {0: "hidden.0", 2: "hidden.1", 4: "hidden.2", 6: "offset"}
    for (theirs, ours), level, (position, layer) in product(heads, range(LEVELS), layers.items()):
        yield f"aflow_net.{theirs}.{level}.{position}", f"flow.{level}.{ours}.{layer}"


def generator_layers(depth: int = 0, prefix: str = "model.model") -> Names:
    """The same for the generator's file, where a level is a list with the next one inside it."""
    slots = (f"{prefix}.{position}" for position in count())
    innermost = depth == LEVELS - 1
    yield from _level(slots, f"generator.down.{depth}", has_norm=depth > 0 and not innermost)
    if not innermost:
        yield from generator_layers(depth + 1, f"{next(slots)}.model")
    next(slots)  # the upsampling
    if depth == 0:
        yield next(slots), "generator.output"
    else:
        yield from _level(slots, f"generator.up.{LEVELS - 1 - depth}", has_norm=True)


def _level(slots: Iterator[str], ours: str, *, has_norm: bool) -> Names:
    yield next(slots), f"{ours}.conv"
    if has_norm:
        yield next(slots), f"{ours}.norm"
    next(slots)  # the ReLU
    for block in range(2):
        theirs = next(slots)
        for position, layer in {0: "conv1", 1: "norm1", 3: "conv2", 4: "norm2"}.items():
            yield f"{theirs}.block.{position}", f"{ours}.blocks.{block}.{layer}"
