"""A PASTA-GAN++ bundle's three networks beside eager PyTorch, in turns, and a pair's host work.

python -m benchmarks.outfits BUNDLE SNAPSHOT POSE PARSER PERSON DONOR ANNOTATIONS
"""

import argparse
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from metafit import BodyParser, JointFinder, TryOn
from metafit.bench.timing import interleaved
from metafit.machine import wall_clock
from metafit.models.checkpoint import load_checkpoint


def enlarged(maps, size):
    """To the photo's size, step by step as OpenPose does it."""
    height, width = size
    large = cv2.resize(maps.transpose(1, 2, 0), None, fx=8, fy=8, interpolation=cv2.INTER_CUBIC)
    unpadded = large[:, : round(width * (len(large) / height))]
    return cv2.resize(unpadded, (width, height), interpolation=cv2.INTER_CUBIC)


def plain_peaks(heatmaps, size):
    peaks = []
    for heatmap in enlarged(heatmaps, size).transpose(2, 0, 1)[:18]:
        blurred = gaussian_filter(heatmap.astype(float), 3)
        padded = np.pad(blurred, 1)
        around = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
        rows, columns = np.nonzero((blurred > 0.1) & (blurred >= np.max(around, 0)))
        peaks += zip(columns, rows, heatmap[rows, columns], strict=True)
    return np.array(peaks).reshape(-1, 3)


@torch.inference_mode()
def plain_labels(network, scales):
    """Twelve passes, each enlarged by itself."""
    photos, total = list(network.inputs(scales).values()), 0
    enlarge = partial(torch.nn.functional.interpolate, mode="bilinear", align_corners=True)
    for photo in photos:
        straight, mirrored = enlarge(
            network.logits(torch.cat([photo, photo.flip(3)])), photo.shape[2:]
        )
        both = (straight + mirrored[[*range(14), 15, 14, 17, 16, 19, 18]].flip(2)) / 2
        total = total + enlarge(both[None], photos[0].shape[2:])
    return total[0].argmax(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("bundle", "snapshot", "pose", "parser", "person", "donor", "annotations"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    cv2.setNumThreads(args.threads)
    generator, pose, labeller = (
        load_checkpoint(path).network for path in (args.snapshot, args.pose, args.parser)
    )
    joints, labels = (
        kind.load(args.bundle, threads=args.threads) for kind in (JointFinder, BodyParser)
    )
    model = TryOn.load(args.bundle, threads=args.threads, annotations=args.annotations)
    photo = np.array(Image.open(args.person))

    def prepared():
        pair = model.prepare_person(args.person), model.prepare_garment(args.donor)
        return model.pipeline.feeds(pair)

    def plain_openpose():
        """It stops short of linking the peaks, unlike ours."""
        made = pose.answer(joints.prepare("person", photo).tensors)
        return plain_peaks(made["heatmaps"], joints.size), enlarged(made["fields"], joints.size)

    item = prepared()
    pixels, scales = (
        item[0].tensors | item[1].tensors,
        labels.prepare("person", photo).tensors,
    )
    rivals = {
        "OpenPose": (lambda: joints(photo), plain_openpose),
        "Graphonomy": (lambda: labels(photo), lambda: plain_labels(labeller, scales)),
        "the generator": (
            lambda: model.session(pixels, ["picture"]),
            lambda: generator.answer(pixels),
        ),
    }
    for name, works in rivals.items():
        timers = dict(zip(("ours", "eager"), map(wall_clock, works), strict=True))
        ours, eager = (
            latency.p50_ms
            for latency in interleaved(timers, 1, 20 if name == "OpenPose" else args.runs).values()
        )
        print(f"{name}: {ours:.0f} ms against {eager:.0f} ms, {eager / ours:.2f}×", flush=True)
    [latency] = interleaved({"": wall_clock(prepared)}, 1, 20).values()
    print(f"preparing a pair from its files: {latency.p50_ms:.0f} ms")


if __name__ == "__main__":
    main()
