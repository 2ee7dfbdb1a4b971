"""From a build's options and photos to its ranked layers, by way of the ranges file."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from metafit.batch.pairs import Pair
from metafit.building.options import DEFAULT_QUANTISED_DB, DEFAULT_RANGE_METHOD, BuildOptions
from metafit.building.photos import divide_photos
from metafit.building.reference import Arrays, graph_inputs
from metafit.building.sidecars import Sidecars
from metafit.calibration.cache import Origin, StaleRangesError, read_ranges, write_ranges
from metafit.calibration.dialects import choose_dialect
from metafit.calibration.executor import Inputs
from metafit.calibration.layers import find_layers, tensors_around
from metafit.calibration.plan import plan_layers
from metafit.calibration.ranges import Range, collect_ranges
from metafit.calibration.ranking import Ranking, rank
from metafit.errors import BuildError, InputError
from metafit.export.graph import shape
from metafit.manifest import Manifest
from metafit.progress import progress

log = logging.getLogger(__name__)

PAIRS_RANKED_ON = 8


class Calibrator:
    def __init__(self, options: BuildOptions, described: Manifest, pairs: Sequence[Pair]) -> None:
        """Raises for all that is knowable beforehand."""
        self.method = options.range_method or DEFAULT_RANGE_METHOD
        self.floor_db = options.min_psnr or DEFAULT_QUANTISED_DB
        self._dialect = choose_dialect(described.backend, described.precision)
        sidecars = Sidecars.beside(options.output)
        if options.ranges:
            sidecars = dataclasses.replace(sidecars, ranges=options.ranges)
        sidecars.check_replaceable()
        self.photos = divide_photos(pairs, described.size, described.precision)
        self._file = sidecars.ranges
        self._origin = Origin(
            described.checkpoint_sha256,
            described.size,
            self.photos.calibrating_sha256,
            described.corners,
        )
        try:
            self._known = read_ranges(self._file, self._origin) if self._file.exists() else {}
        except StaleRangesError as error:
            if options.ranges:
                raise InputError(f"{error}; name a new file, or leave --ranges out") from error
            log.info("%s; collecting them again", error)
            self._known = {}

    def rank(self, model: ir.Model, traced: ir.Model) -> Ranking:
        layers = find_layers(model, traced)
        if not any(map(self._dialect.takes, layers)):
            raise BuildError("no convolution of this network has widths that 8-bit kernels take")
        ranges = self._ranges(model, tensors_around(layers))
        plans = plan_layers(layers, ranges, self.method, self._dialect)
        log.info("ranking %d layers", len(plans))
        samples = _inputs(self.photos.calibrating[:PAIRS_RANKED_ON], "ranking")
        return rank(model, plans, self._dialect, samples)

    def _ranges(self, model: ir.Model, tensors: dict[str, ir.Value]) -> dict[ir.Value, Range]:
        """Another target's graph may have tensors that the file lacks; they are added to it."""
        known = self._known
        missing = {
            name: value
            for name, value in tensors.items()
            if name not in known or len(known[name].channel_means) != shape(value)[1]
        }
        if missing:
            log.info("collecting the ranges of %d tensors", len(missing))
            known |= collect_ranges(
                model.graph, missing, _inputs(self.photos.calibrating, "ranges")
            )
            write_ranges(self._file, self._origin, known)
        else:
            log.info("using the ranges in %s", self._file)
        return {value: known[name] for name, value in tensors.items()}


def _inputs(samples: Sequence[Arrays], label: str) -> Iterator[Inputs]:
    for pixels in progress(samples, label, len(samples)):
        yield graph_inputs(pixels)
