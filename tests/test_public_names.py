"""What the manual promises to programs. Taking a name or an argument from here breaks them."""

import importlib
import inspect
from functools import reduce

import pytest

import metafit

PUBLIC = {
    "metafit": {
        "MetafitError": "",
        "garment_mask": "source",
        "picture_bytes": "picture image_format quality",
        "save_picture": "picture path",
        "Annotated": "photo joints labels sleeves",
        "JointFinder.load": "bundle backend device threads",
        "BodyParser.load": "bundle backend device threads",
        "TryOn.load": "bundle backend device threads fit max_side mode annotations old_clothes",
        "TryOn.__call__": "self person garment mask mode",
        "TryOn.batch": "self pairs on_device",
        "TryOn.trace": "self person garment mask mode",
        "TryOn.stream": "self garment mask",
        "TryOn.prepare_person": "self person",
        "TryOn.prepare_garment": "self garment mask mode",
        "TryOn.encode_person": "self person",
        "TryOn.encode_garment": "self garment mask mode",
        "TryOn.warm_up": "self",
        "TryOn.close": "self",
        "EncodingCache": "model max_bytes",
        "EncodingCache.encode": "self photos",
        "EncodingCache.batch": "self pairs",
        "EncodingCache.trace": "self person garment",
    },
    "metafit.errors": {"InputError": "", "AccuracyError": "", "BackendError": ""},
    "metafit.images": {
        "person_pixels": "source size fit",
        "garment_pixels": "source mask size fit",
    },
    "metafit.video": {"dress_clip": "model clip garment output mask"},
    "metafit.models.checkpoint": {
        "load_checkpoint": "paths corners allow_changed_source network trainable",
        "save_checkpoint": "network path size",
        "unfold_norms": "network inputs",
    },
    "metafit.building.build": {"build": "checkpoint output options"},
    "metafit.models.lite": {"PfafnLite": "encoder_widths head_widths generator_widths"},
    "metafit.plugins.tensorrt": {"register_plugins": "name"},
    "metafit.plugins.torch_ops": {"correlation": ""},
    "metafit.plugins.torch_cuda": {"warp": "", "compose_flow": ""},
}


@pytest.mark.parametrize("module", PUBLIC)
def test_each_name_is_there_with_its_arguments(module):
    for name, arguments in PUBLIC[module].items():
        found = reduce(getattr, name.split("."), importlib.import_module(module))
        assert callable(found)
        if arguments:
            assert " ".join(inspect.signature(found).parameters).startswith(arguments), name


def test_the_package_exports_nothing_unlisted():
    assert set(metafit.__all__) == {name.partition(".")[0] for name in PUBLIC["metafit"]}
