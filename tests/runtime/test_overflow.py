"""A NaN or an infinity at run time is that pair's error, and no picture."""

from pathlib import Path

import numpy as np
import pytest
from drawn_photos import scene, shirt
from overflowing import FLAT, WHOLE, overflowing

from metafit import EncodingCache, TryOn
from metafit.errors import AccuracyError

BUNDLES = {"openvino": {}, "onnxruntime": {"backend": "onnxruntime", "max_batch": 3}}
BUNDLES["fp16"] = {"precision": "fp16"}


@pytest.mark.parametrize(
    ("source", "stage", "convolution", "value"),
    [
        ("onnxruntime", "person", 0, np.nan),  # becomes an index out of bounds
        ("onnxruntime", "warp", -1, np.inf),  # sampling would clamp it
        ("openvino", "warp", 12, np.nan),
        ("openvino", "generate", -1, np.inf),  # tanh would make it 1
        ("fp16", "warp", -1, 1e5),  # finite until it is rounded
        ("format_1", "warp", -1, np.nan),
        ("format_1", "generate", -1, np.nan),
    ],
)
def test_every_call_refuses_that_pair_alone(
    build, tmp_path, capfd, source, stage, convolution, value
):
    stored = Path(__file__).with_name(source)
    bundle = stored if stored.exists() else build("pfafn", **BUNDLES[source])
    bundle = overflowing(bundle, tmp_path / "bundle", stage, convolution, value)
    capfd.readouterr()
    with TryOn.load(bundle, fit="stretch") as model:
        cache = EncodingCache(model)
        good = model.prepare_person(scene()), model.prepare_garment(shirt())
        bad = model.prepare_person(FLAT), model.prepare_garment(FLAT, WHOLE)
        expected = model(*good)
        for call in (model, model.trace, cache.trace):
            with pytest.raises(AccuracyError, match=r"^this fp\d\d bundle gives NaN or infinity"):
                call(*bad)
        assert not any(model.encodings.get(photo.key) for photo in bad)
        with pytest.raises(AccuracyError):
            model(*cache.encode(bad))
        for call in (model.batch, cache.batch, lambda pairs: model.batch(pairs, on_device=True)):
            with pytest.raises(AccuracyError, match=r"^pairs\[4\]: "):
                call([good] * 4 + [bad, good])
        assert np.array_equal(cache.batch([good]), [expected])
    assert capfd.readouterr().err == ""
