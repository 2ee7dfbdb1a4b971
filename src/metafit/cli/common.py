"""What the commands share: options, logging, and errors as a line or two."""

import argparse
import logging
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, TypeVar, cast, get_args

from metafit import __version__
from metafit.backends import BackendName
from metafit.cli.interrupts import interruptible
from metafit.errors import MetafitError
from metafit.progress import printable

if TYPE_CHECKING:
    from metafit.bundle import Bundle
    from metafit.pipelines.model import Model
    from metafit.pipelines.settings import Settings
    from metafit.runtime.session import Session

AnyModel = TypeVar("AnyModel", bound="Model")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


class _Escaping:
    """Wraps a stream to escape control characters, which a file's name may hold.

    Line breaks pass, but not those in the command's own arguments.
    """

    def __init__(self, stream: TextIO, args: argparse.Namespace) -> None:
        self._stream = stream
        values = (
            v for each in vars(args).values() for v in (each if type(each) is list else [each])
        )
        self._broken = [text for text in map(str, values) if "\n" in text.strip("\n")]

    def write(self, text: str) -> int:
        for argument in self._broken:
            text = text.replace(argument, printable(argument))
        return self._stream.write("\n".join(map(printable, text.split("\n"))))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="print no progress")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    parser.add_argument("--version", action="version", version=f"metafit {__version__}")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=get_args(BackendName), help="default: the one the bundle was built for"
    )
    parser.add_argument("--device", type=int, default=0, metavar="N", help="GPU index (default: 0)")
    parser.add_argument(
        "--threads", type=positive, metavar="N", help="CPU threads (default: all that it may use)"
    )


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine", type=Path, required=True, metavar="BUNDLE", help="made by metafit-export build"
    )
    add_device_options(parser)


def add_fit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fit",
        choices=["auto", "pad", "crop", "stretch"],
        default="auto",
        help="auto (default) finds the person, and gives their own photo back; the others give "
        "the network's small picture",
    )
    parser.add_argument(
        "--max-side",
        type=positive,
        default=2048,
        metavar="PIXELS",
        help="of a result (default: 2048)",
    )
    parser.add_argument(
        "--mode",
        choices=["full", "upper", "lower"],
        help="PASTA-GAN++: which of the other person's clothes to put on (default: full)",
    )
    parser.add_argument(
        "--old-clothes",
        choices=["keep", "remove"],
        help="lay the top over them, or paint them away (default: keep with the built-in model)",
    )
    parser.set_defaults(annotations=None)


def add_annotations_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--annotations",
        type=Path,
        metavar="DIR",
        help="PASTA-GAN++: read keypoints/STEM_keypoints.json and parsing/STEM.png here",
    )


def open_session(args: argparse.Namespace, bundle: Path, job: str | None = None) -> "Session":
    from metafit.bundle import Bundle
    from metafit.runtime.session import Session

    opened = Bundle.open(bundle)
    return Session.open(
        opened.for_job(job or opened.job), args.backend, device=args.device, threads=args.threads
    )


def settings_of(args: argparse.Namespace, bundle: "Bundle") -> "Settings":
    from metafit.pipelines.settings import Settings
    from metafit.pipelines.table import pipeline_for

    pipeline = pipeline_for(bundle)
    settings = Settings(args.fit, args.max_side, args.mode, args.annotations, args.old_clothes)
    pipeline.require_file_support(settings, bundle)
    return pipeline.settled(settings, bundle)


def load_model(args: argparse.Namespace, kind: "type[AnyModel]") -> "AnyModel":
    from metafit.bundle import Bundle

    bundle = Bundle.open(args.engine)
    return kind.open(bundle, settings_of(args, bundle), args.backend, args.device, args.threads)


def run_command(command: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """Run `command` with progress on standard error, and return the exit status."""
    stdout, stderr = (cast(TextIO, _Escaping(stream, args)) for stream in (sys.stdout, sys.stderr))
    log, handler = logging.getLogger("metafit"), logging.StreamHandler(stderr)
    log.addHandler(handler)
    log.setLevel(logging.WARNING if args.quiet else logging.INFO)
    try:
        with interruptible(), redirect_stdout(stdout):
            return command(args)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if args.traceback:
            sys.excepthook = lambda *raised: traceback.print_exception(*raised, file=stderr)
            raise
        print(f"error: {_describe(error)}", file=stderr)
        return 1
    finally:
        log.removeHandler(handler)


def _describe(error: Exception) -> str:
    if isinstance(error, MetafitError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{printable(error.filename2 or error.filename)}: {error.strerror}"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}\nRun again with --traceback to see where."
