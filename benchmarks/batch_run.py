"""Every person with every garment, as `metafit-run` does it, beside the sum of its stage times.

    python -m benchmarks.batch_run BUNDLE PEOPLE_DIR GARMENTS_DIR

Start-up is left out. The stages are timed before and after each run.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from metafit import TryOn
from metafit.batch.outputs import Outputs
from metafit.batch.run import local_renderer, run_batch
from metafit.bench.benchmark import benchmark
from metafit.datasets.pairs import crossed_pairs
from metafit.machine import wall_clock


def stage_seconds(model, pairs):
    """Sum the stages' times over the pairs, with each photo encoded once."""
    stages = benchmark(model.session, runs=10).stages
    counts = {role: len({getattr(pair, role) for pair in pairs}) for role in ("person", "garment")}
    return sum(stage.p50_ms * counts.get(name, len(pairs)) for name, stage in stages.items()) / 1000


def run(model, pairs):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Outputs(Path(folder))
        renderer = local_renderer(model)
        report = run_batch(renderer, pairs, outputs, resume=False)
    assert report.written == len(pairs), report.failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("bundle", "people", "garments"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    pairs = crossed_pairs(args.people, args.garments)
    with TryOn.load(args.bundle) as model:
        sums = [stage_seconds(model, pairs)]
        for _ in range(3):
            seconds = wall_clock(lambda: run(model, pairs))()
            sums.append(stage_seconds(model, pairs))
            stages = statistics.fmean(sums[-2:])
            print(f"{seconds:.1f} s; its stages {stages:.1f} s; ratio {seconds / stages:.2f}")


if __name__ == "__main__":
    main()
