"""metafit-serve: a bundle behind HTTP, with a page to try it on."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from metafit.cli.common import (
    Parser,
    add_common_options,
    add_engine_options,
    add_fit_option,
    load_model,
    positive,
    run_command,
)
from metafit.extras import needs_extra
from metafit.machine import limit_heaps


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="metafit-serve", description="Serve try-ons over HTTP.")
    add_engine_options(parser)
    add_fit_option(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--catalog", type=Path, metavar="DIR", help="garments to offer by id")
    parser.add_argument(
        "--queue", type=positive, metavar="N", help="requests held before a 503 (default: 32)"
    )
    parser.add_argument(
        "--max-upload-mb", type=positive, metavar="N", help="for a whole request (default: 64)"
    )
    parser.add_argument(
        "--cache-mb", type=positive, metavar="N", help="for reused encodings (default: 250)"
    )
    add_common_options(parser)
    return run_command(_serve, parser.parse_args(argv))


def _serve(args: argparse.Namespace) -> int:
    limit_heaps(1)  # or the decoding threads keep 250 MB that they have freed
    with needs_extra("serve"):
        from metafit.serve.app import create_app, serve
        from metafit.serve.service import Limits

    limits = Limits(
        args.queue or Limits.queue,
        args.max_upload_mb * 10**6 if args.max_upload_mb else Limits.upload_bytes,
        args.cache_mb * 10**6 if args.cache_mb else Limits.cache_bytes,
    )
    with load_model(args) as model:
        serve(create_app(model, args.catalog, limits), args.host, args.port)
    return 0
