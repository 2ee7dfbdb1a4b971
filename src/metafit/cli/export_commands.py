"""What each of metafit-export's commands calls and prints. Each imports only what it needs."""

import argparse
from pathlib import Path

from metafit.building.options import BuildOptions, check_floor
from metafit.errors import InputError
from metafit.extras import needs_extra


def build(args: argparse.Namespace) -> int:
    args.checkpoint = _weights(args)
    options = BuildOptions(**{name: getattr(args, name) for name in BuildOptions.__annotations__})
    with needs_extra("export"):
        from metafit.building.build import build_bundle
        from metafit.building.sidecars import Sidecars
        from metafit.cli.figures import print_report, print_scores
    built = build_bundle(options)
    manifest = built.bundle.manifest
    print_scores(built.scores)
    if built.report:
        print_report(built.report, Sidecars.beside(args.output))
    print(
        f"wrote {args.output}: {manifest.architecture}, {manifest.precision}, {manifest.backend}"
        + (f" for {manifest.gpu}" if manifest.gpu else "")
    )
    if not manifest.executed_at_build:
        print(
            "It could not run here: the figures are its graph's, emulated on the CPU. "
            "It will check itself when it is loaded."
        )
    return 0


def onnx(args: argparse.Namespace) -> int:
    weights = _weights(args)
    with needs_extra("export"):
        from metafit.building.onnx_file import export_onnx
    score = export_onnx(
        weights,
        args.output,
        size=args.size,
        precision=args.precision,
        portable=args.portable,
        dynamic_batch=args.dynamic_batch,
    )
    print(f"wrote {args.output}: {args.precision}, {score:.1f} dB against PyTorch on the CPU")
    return 0


def verify(args: argparse.Namespace) -> int:
    from metafit.runtime.tryon import TryOn

    weights = _weights(args)
    check_floor(args.min_psnr)
    if args.min_psnr and not args.pairs:
        raise InputError("--min-psnr is a mean over photos: give --dataroot and --pairs")
    with TryOn.load(
        args.bundle, backend=args.backend, device=args.device, threads=args.threads
    ) as model:
        floor = model.bundle.manifest.probe_floor_db
        print(f"files intact; probe {model.probe_db:.1f} dB against PyTorch (floor {floor:g} dB)")
        if weights or args.dataroot or args.pairs:
            with needs_extra("export"):
                from metafit.building.parity import require_floor
                from metafit.building.reference import listed_pairs
                from metafit.building.verify import require_mean, verify_bundle
                from metafit.cli.figures import print_fidelity, print_scores
            scores, fidelity = verify_bundle(
                model, weights, listed_pairs(args.dataroot, args.pairs)
            )
            print_scores(scores)
            if fidelity:
                print_fidelity(fidelity)
            require_floor(scores, model.bundle.manifest)
            if fidelity:
                require_mean(fidelity, args.min_psnr or 0)
    return 0


def plugins(args: argparse.Namespace) -> int:
    from metafit.plugins.native import build_native_plugins

    build_native_plugins(args.output, args.tensorrt_root, sms=args.gpu, nvcc=args.nvcc)
    print(f"wrote {args.output}; give it to build with --native-plugins")
    return 0


def triton(args: argparse.Namespace) -> int:
    from metafit.bundle import Bundle
    from metafit.engines.triton import write_repository

    write_repository(Bundle.open(args.bundle), args.output)
    print(f"wrote {args.output}")
    return 0


def _weights(args: argparse.Namespace) -> tuple[Path, ...]:
    halves = tuple(path for path in (args.warp, args.gen) if path)
    if len(halves) == 1 or (halves and args.checkpoint):
        raise InputError("give either a checkpoint folder, or both --warp and --gen")
    return (args.checkpoint,) if args.checkpoint else halves
