import dataclasses
import json
import pickle

import numpy as np
import onnx_ir as ir
import pytest
import torch
from calibration_support import calibrated, inputs, pixels

from metafit.bundle.measures import psnr
from metafit.calibration.dialects import choose_dialect
from metafit.calibration.ranges import Range, Statistics
from metafit.calibration.ranges_file import Origin, read_ranges, write_ranges
from metafit.errors import BuildError, CheckpointError, InputError
from metafit.graphs.walker import apply, execute

ORIGIN = Origin("a" * 64, (256, 192), "b" * 64)
RANGES = {'a "layer":input': Range((-2.0, 9.0), (-1.0, 5.5), (0.0, 4.0), (0.25, -1.0))}


def range_of(*arrays):
    statistics = Statistics()
    for array in arrays:
        statistics.add(torch.tensor(array, dtype=torch.float32))
    return statistics.range()


def test_the_executor_computes_what_the_network_does(architecture):
    case = calibrated(architecture)
    results, expected = execute(case.model.graph, inputs(9)), case.network.answer(pixels(9))
    assert results.keys() == expected.keys()
    assert min(psnr(results[name][0], expected[name]) for name in expected) > 90


def test_the_executor_names_an_op_that_it_lacks():
    with pytest.raises(BuildError, match="cannot run a Einsum"):
        apply(ir.node("Einsum", []), [torch.zeros(1)])


@pytest.mark.parametrize("scale", [1e-4, 1, 3e4])
def test_streamed_statistics_are_those_of_all_the_values(scale):
    # Later photos are wider than the first, which a histogram with fixed edges could not follow.
    rng = np.random.default_rng(0)
    photos = [rng.normal(0.3, width, (1, 4, 200, 200)) * scale for width in (0.1, 1, 2)]
    found, values = range_of(*photos), np.concatenate(photos)
    assert found.max == pytest.approx((values.min(), values.max()), rel=1e-5)
    ends = np.percentile(values, [0.001, 99.999], method="inverted_cdf")
    assert found.percentile == pytest.approx(ends, rel=0.01)
    assert found.channel_means == pytest.approx(values.mean((0, 2, 3)), rel=1e-4)


def test_mse_ranges_lose_least_on_long_tails():
    values = np.random.default_rng(0).laplace(size=(1, 8, 180, 180)).astype(np.float32)
    found, dialect = range_of(values), choose_dialect("openvino", "int8")

    def error(span):
        return np.mean((dialect.grid(span).rounded(values) - values) ** 2)

    assert error(found.mse) < error(found.percentile) < error(found.max)
    assert error(found.mse) < min(error(np.multiply(found.mse, by)) for by in (0.85, 1.15))


@pytest.mark.parametrize("value", [0.0, 3.0, -3.0])
def test_a_constant_tensor_keeps_its_value_and_zero(value):
    found = range_of(np.full((1, 2, 4, 4), value))
    for backend in ("openvino", "tensorrt"):
        for span in (found.max, found.percentile, found.mse):
            grid = choose_dialect(backend, "int8").grid(span)
            assert grid.rounded(np.float32([0, value])) == pytest.approx([0, value], rel=0.01)


def test_statistics_do_not_grow_with_the_photos():
    statistics, sizes = Statistics(), set()
    for _ in range(20):
        statistics.add(torch.randn(1, 4, 8, 8))
        sizes.add(len(pickle.dumps(statistics)) // 1000)
    assert len(sizes) == 1


def test_nan_is_refused():
    with pytest.raises(CheckpointError, match="NaN"):
        range_of(np.full((1, 1, 2, 2), np.nan))


def test_ranges_come_back_from_their_file(tmp_path):
    write_ranges(tmp_path / "ranges.json", ORIGIN, RANGES)
    assert read_ranges(tmp_path / "ranges.json", ORIGIN) == RANGES


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"checkpoint_sha256": "c" * 64}, "another checkpoint"),
        ({"size": (512, 384)}, "for --size 256x192"),
        ({"photos_sha256": "c" * 64}, "other photos"),
    ],
)
def test_stale_ranges_are_refused(tmp_path, change, reason):
    write_ranges(tmp_path / "ranges.json", ORIGIN, RANGES)
    with pytest.raises(InputError, match=reason):
        read_ranges(tmp_path / "ranges.json", dataclasses.replace(ORIGIN, **change))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"format_version": 1', '"format_version": 2', "format is 2"),
        ("metafit-ranges", "other", "did not write"),
        ("5.5", "NaN", "must include zero"),
        ("-2.0", "2.0", "include zero"),
        ("0.25", "Infinity", "no number"),
        ('"mse"', '"entropy"', "missing required field `mse`"),
        ("}\n}", "", "cannot be read"),
    ],
)
def test_damaged_ranges_are_refused(tmp_path, old, new, reason):
    path = tmp_path / "ranges.json"
    write_ranges(path, ORIGIN, RANGES)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=reason):
        read_ranges(path, ORIGIN)


def test_ranges_saved_by_an_editor_are_still_read(tmp_path):
    path = tmp_path / "ranges.json"
    write_ranges(path, ORIGIN, RANGES)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), "utf-8-sig", newline="\r\n")
    assert read_ranges(path, ORIGIN) == RANGES
