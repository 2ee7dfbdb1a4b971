"""metafit-serve: a bundle behind HTTP, with a page to try it on."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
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
        "--queue",
        type=positive,
        metavar="N",
        help="requests held before a 503 (default: 32, or 2 a core if that is more)",
    )
    parser.add_argument(
        "--max-upload-mb", type=positive, metavar="N", help="for a whole request (default: 64)"
    )
    parser.add_argument(
        "--cache-mb", type=positive, metavar="N", help="for reused encodings (default: 250)"
    )
    parser.add_argument(
        "--people-mb", type=positive, metavar="N", help="for photos kept by id (default: 500)"
    )
    parser.add_argument(
        "--people-minutes", type=positive, metavar="N", help="how long each is kept (default: 30)"
    )
    parser.add_argument(
        "--mirrors", type=_count, metavar="N", help="live mirrors at once, or 0 (default: 4)"
    )
    parser.add_argument(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="ORIGIN",
        help="a site whose pages may call this server, as in https://shop.example (default: none)",
    )
    parser.add_argument("--log-requests", action="store_true", help="print a line of JSON for each")
    add_common_options(parser)
    return run_command(_serve, parser.parse_args(argv))


def _count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def _origin(text: str) -> str:
    """Parse an origin into the form that a browser sends."""
    found = re.fullmatch(
        r"([a-z][a-z0-9+.-]*)://([a-z0-9.-]+|\[[0-9a-f:]+\])(:\d+)?/?", text.lower()
    )
    if not found:
        if text == "*":
            return text
        raise argparse.ArgumentTypeError(f"{text!r} is not an origin, as in https://shop.example")
    scheme, host, port = found.groups("")
    return (
        f"{scheme}://{host}{'' if (scheme, port) in (('http', ':80'), ('https', ':443')) else port}"
    )


def _serve(args: argparse.Namespace) -> int:
    limit_heaps(1)  # or the decoding threads keep 250 MB that they have freed
    with needs_extra("serve"):
        from metafit.serve.app import create_app
        from metafit.serve.process import hearing_hangups, serve
        from metafit.serve.service import Limits
    from metafit.pipelines.tryon import TryOn

    limits = Limits(
        args.queue or Limits.queue,
        args.max_upload_mb * 10**6 if args.max_upload_mb else Limits.upload_bytes,
        args.cache_mb * 10**6 if args.cache_mb else Limits.cache_bytes,
        args.people_mb * 10**6 if args.people_mb else Limits.people_bytes,
        args.people_minutes * 60 if args.people_minutes else Limits.people_seconds,
        Limits.mirrors if args.mirrors is None else args.mirrors,
    )
    with hearing_hangups() as hangups, load_model(args, TryOn) as model:
        app = create_app(
            model, args.catalog, limits, origins=args.allow_origin, log_requests=args.log_requests
        )
        serve(app, args.host, args.port, hangups, partial(load_model, args, TryOn))
    return 0
