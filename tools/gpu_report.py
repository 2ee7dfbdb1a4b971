"""Test and time metafit on this machine's GPU, and write one report that is fit to send us."""

import argparse
import getpass
import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
KIT = CHECKOUT / "out/gpu-kit"
POSE_FILE = KIT / "pose.whl"
PARTS = ("job", "tests", "engines", "sanitizer", "races", "kernels", "bundles", "peers")
MEANS = {
    "tensorrt": "FP16 engines of TensorRT",
    "tensorrt-rtx": "FP16 engines of TensorRT-RTX",
    "onnxruntime-cuda": "an FP16 bundle on ONNX Runtime's CUDA provider",
    "pytorch-cuda": "an FP16 bundle on metafit's kernels and PyTorch",
    "pytorch": "a rehearsal on the CPU, with FP16 emulated; nothing here ran on a GPU",
}
PROBE = """
import sys
try:
    from metafit.backends import BACKENDS
    backend, device = sys.argv[1], "no GPU"
    if backend != "pytorch":
        from metafit.plugins.driver import check_driver, open_device
        device = open_device()
    if not backend:
        from metafit.engines.targets import choose_backend
        if not BACKENDS[backend := choose_backend("auto", None, None)].on_gpu:
            sys.exit("no back end for the GPU is installed")
    if BACKENDS[backend].on_gpu:
        check_driver(BACKENDS[backend].extra)
    print(device, backend, sep="\\n")
except ModuleNotFoundError as error:
    sys.exit(f"{error}; install metafit, or bring what `make gpu-kit` packs")
except Exception as error:
    sys.exit(str(error))
"""
ENGINE_TESTS = "tests/gpu/test_engines_gpu.py"
PACKAGES = re.compile(r"torch|numpy|onnx|tensorrt|polygraphy|cuda|cupy|openvino", re.IGNORECASE)
OTHER_PATH = re.compile(
    r"""(?<![\w.])(?:[A-Z]:|HOME|\.\.)?[/\\](?:[^\s/\\'":][^\n/\\'":]*[/\\])+"""
)
MAX_LINES = 300


@dataclass(frozen=True)
class Step:
    title: str
    command: Sequence[str | Path]
    lacks: str = ""
    after: str = ""
    """The title of a step that must have passed."""
    environment: Mapping[str, str] = field(default_factory=dict)
    shown: bool = False
    """Whether its output is printed, besides going into the report."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/gpu-report.md"))
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--backend", choices=MEANS, help="default: the best that is installed")
    parser.add_argument("--minutes", type=float, default=9, help="for each part (default: 9)")
    parser.add_argument("--checkpoint", type=Path, help="default: PF-AFN with random weights")
    parser.add_argument("--size", help="with --checkpoint: as for metafit-export build")
    parser.add_argument("--corners", help="likewise")
    with tempfile.TemporaryDirectory() as name:
        return report(parser.parse_args(arguments), Path(name))


def wheel_folder(python: str) -> Path:
    return KIT / f"wheels-{python}"


def report(options: argparse.Namespace, scratch: Path) -> int:
    for wheel in wheel_folder("{}.{}".format(*sys.version_info)).glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "packages")
    probe = Step("GPU", [sys.executable, "-P", "-c", PROBE, options.backend or ""])
    outcome, found = run(probe, 120, scratch)
    if outcome != "passed":
        print(f"Nothing was run: {found.strip() or outcome}", file=sys.stderr)
        return 1
    *_, gpu, backend = found.splitlines()
    print(means := f"Back end: {backend}, {MEANS[backend]}.")
    steps, outcomes = parts(backend, scratch, options), {}
    sections = [_section("Machine", f"{gpu}\n{_machine()}")]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for part in options.only:
        deadline = time.monotonic() + 60 * options.minutes
        for step in (step for step in steps[part] if step.title not in outcomes):
            sections.append(attempt(step, outcomes, deadline, scratch))
            # After every step, so that an interrupted run leaves what it has.
            rows = "".join(f"| {title} | {result} |\n" for title, result in outcomes.items())
            text = (
                f"# metafit GPU report\n\n{means}\nMain job: {_verdict(steps['job'], outcomes)}."
                f"\n\n| Step | Result |\n|---|---|\n{rows}{''.join(sections)}"
            )
            options.output.write_text(anonymous(text, scratch), encoding="utf-8")
    print(f"wrote {options.output}")
    for picture in scratch.glob("pictures/*.png"):
        folder = options.output.with_name(f"{options.output.stem}-pictures")
        folder.mkdir(exist_ok=True)
        print(f"wrote {shutil.copy(picture, folder)}")
    return int(any(outcome.startswith("failed") for outcome in outcomes.values()))


def parts(backend: str, scratch: Path, options: argparse.Namespace) -> dict[str, list[Step]]:
    """List each part's steps. Any part can run alone."""
    if options.checkpoint:
        weights, inputs = options.checkpoint.absolute(), []
    else:
        weights = scratch / "weights"
        inputs = [Step("Checkpoint", _module("tools.job_inputs", "checkpoint", weights))]
    trained = [f"--{name}={x}" for name in ("size", "corners") if (x := getattr(options, name))]
    pose = ["--pose", POSE_FILE] if POSE_FILE.is_file() else []

    def build(title: str, bundle: Path, *more: str | Path) -> Step:
        line = command("export", "build", weights, *trained, *more, "-o", bundle)
        return Step(title, line, after=inputs[0].title if inputs else "")

    def bench(title: str, bundle: Path, built: Step, *more: str | Path) -> Step:
        line = command("bench", "--engine", bundle, *more)
        return Step(title, line, after=built.title, shown=True)

    single, batched, exact = scratch / "single", scratch / "batched", scratch / "exact"
    half = "--backend", backend, "--precision", "fp16"
    built = build("Build", single, *half, *pose)
    built_batched = build("Build for batches", batched, *half, "--pose", "none", "--max-batch", "8")
    peers = bench("Beside eager PyTorch", single, built, "--compare", weights)

    built_exactly = build("Build in FP32 for the CPU", exact, "--backend", "onnxruntime", *pose)
    photos, pictures = scratch / "photos", scratch / "pictures"
    pair = photos / "people/1.jpg", photos / "garments/1.jpg"
    request = _module("tools.job_checks", "request", single, *pair, pictures / "1__1.png")

    def dress(title: str, check: str, ours: Path, *more: str) -> list[Step]:
        """Run both bundles on every pair of photos, and compare their pictures."""
        theirs = ours.with_name(f"{ours.name}-fp32")
        run = command("run", "--person", photos / "people", "--garment", photos / "garments", *more)
        compare = _module("tools.job_checks", check, ours, theirs)
        exactly = [*run, "--engine", exact, "-o", theirs]
        return [
            Step(title, [*run, "--engine", single, "-o", ours], after=built.title),
            Step(f"{title}, in FP32", exactly, after=built_exactly.title),
            Step(f"{title}, FP16 against FP32", compare, after=title, shown=True),
        ]

    job = [
        *inputs,
        Step("Photos", _module("tools.job_inputs", "photos", photos)),
        built,
        built_exactly,
        *dress("Full-size pictures", "composites", pictures),
        *dress("The network's pictures", "compare", scratch / "padded", "--fit", "pad"),
        peers,
        bench("From photos to files", single, built, "--photos", *pair),
        Step("One request", request, _lacking(scratch, "fastapi"), "Full-size pictures"),
    ]

    pytest = _module("pytest", "-m", "gpu", "-q", "--tb=short", "--color=no")
    pytest += ["-p", "no:cacheprovider", f"--basetemp={scratch / 'pytest'}"]
    pytest.append("--continue-on-collection-errors")  # One file may need an absent library.
    no_pytest = _lacking(scratch, "pytest")
    plain = [*pytest, "tests/kernels", "tests/gpu", f"--ignore={ENGINE_TESTS}"]
    own = "not cuda_bundle" if "tensorrt" in backend else f"{backend.replace('-', '_')}_bundle"
    engines, library = [*pytest, ENGINE_TESTS, "-k", own], {"METAFIT_TEST_TENSORRT": backend}

    def sanitized(tool: str, tests: Sequence[str | Path]) -> Step:
        # Some tests make the driver refuse a call on purpose.
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        sanitizer += ["--report-api-errors=no", "--show-backtrace=device"]
        absent = no_pytest if shutil.which(sanitizer[0]) else sanitizer[0]
        return Step(f"compute-sanitizer {tool}", [*sanitizer, *tests], absent)

    return {
        "job": job,
        "tests": [Step("Kernels, buffers and graphs", plain, no_pytest)],
        "engines": [Step("Small bundles", engines, no_pytest, "", library)],
        "sanitizer": [sanitized("memcheck", plain)],
        "races": [sanitized("racecheck", [*pytest, "tests/kernels"])],
        "kernels": [Step("Kernel benchmark", _module("benchmarks.kernels"))],
        "bundles": [
            *inputs,
            built_batched,
            bench("One pair", batched, built_batched),
            bench("One pair, encodings reused", batched, built_batched, "--reuse", "both"),
            bench("Batches of 8", batched, built_batched, "--batch", "8"),
        ],
        "peers": [*inputs, built, peers],
    }


def attempt(step: Step, outcomes: dict[str, str], deadline: float, scratch: Path) -> str:
    """Run a step if it can run, note and print its outcome, and return its section."""
    print(f"{step.title}: ", end="", flush=True)
    if step.lacks or outcomes.get(step.after, "passed") != "passed":
        outcomes[step.title] = f"not run: needs {step.lacks or repr(step.after)}"
        print(outcomes[step.title])
        return ""
    start = time.monotonic()
    outcomes[step.title], output = run(step, deadline - start, scratch)
    ending = f"{outcomes[step.title]}, {time.monotonic() - start:.0f} s"
    shown = step.shown or outcomes[step.title].startswith("failed")
    print("\n".join([ending, *output.splitlines()[-30:]]) if shown else ending)
    return _section(step.title, f"$ {shlex.join(map(str, step.command))}\n{output}\n{ending}")


def run(step: Step, seconds: float, scratch: Path) -> tuple[str, str]:
    """Return the step's outcome and output. It uses the checkout's source and the kit's wheels."""
    path = [str(CHECKOUT / "src"), str(scratch / "packages"), os.environ.get("PYTHONPATH", "")]
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace", newline="") as log:
        process = subprocess.Popen(
            step.command,
            cwd=CHECKOUT,
            env={**os.environ, **settings, **step.environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            status = process.wait(seconds)
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "failed: its part ran out of time (see --minutes)"
        finally:
            if process.poll() is None:  # With its children, which would keep the GPU busy.
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        output = re.sub(r".*\r", "", log.read())  # without progress bars
    if outcome == "passed" and re.search(r"^\d+ skipped[^=\n]* in [\d.]+s", output, re.MULTILINE):
        outcome = "not run: every test was skipped"
    return outcome, output


def anonymous(text: str, scratch: Path) -> str:
    """Remove this machine's folders, its name and its user's name."""
    folders = {scratch: "TMP", CHECKOUT: ".", Path(sys.prefix): "ENV"}
    names = {platform.node(), platform.node().partition(".")[0]}
    with suppress(OSError, KeyError, RuntimeError):  # A container's user may have no name or home.
        folders.setdefault(Path.home(), "HOME")
        names.add(getpass.getuser())
    if root := os.environ.get("TENSORRT_ROOT"):
        folders.setdefault(Path(root).absolute(), "TENSORRT_ROOT")
    text = text.replace(shlex.quote(sys.executable), "python")
    for folder in sorted(folders, key=lambda folder: -len(str(folder))):
        if folder != folder.parent:
            text = re.sub(rf"{re.escape(str(folder))}(?![\w-])", folders[folder], text)
    # Any other path from a root, a home or a parent keeps its last part only.
    text = OTHER_PATH.sub(".../", text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "***", text, flags=re.IGNORECASE)
    return text


def _verdict(steps: Sequence[Step], outcomes: Mapping[str, str]) -> str:
    results = {outcomes.get(step.title, "not run") for step in steps}
    if any(result.startswith("failed") for result in results):
        return "failed"
    return "passed" if results == {"passed"} else "not run in full"


def _machine() -> str:
    lines = [f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"]
    query = "--query-gpu=name,driver_version,memory.total,power.limit,clocks.max.sm"
    for line in (["nvidia-smi", query, "--format=csv"], ["git", "rev-parse", "HEAD"]):
        if shutil.which(line[0]):
            done = subprocess.run(line, cwd=CHECKOUT, capture_output=True, text=True)
            lines += done.stdout.splitlines()
    installed = {f"{found.name} {found.version}" for found in importlib.metadata.distributions()}
    return "\n".join(lines + sorted(filter(PACKAGES.search, installed)))


def _section(title: str, output: str) -> str:
    lines = output.splitlines()
    if len(lines) > MAX_LINES:
        lines = [*lines[: MAX_LINES // 2], "[...]", *lines[-MAX_LINES // 2 :]]
    return f"\n## {title}\n\n" + "".join(f"    {line}\n" for line in lines)


def command(module: str, *arguments: str | Path) -> list[str | Path]:
    """Give the command line of metafit-MODULE, which need not be installed."""
    script = f"from metafit.cli.{module} import main; raise SystemExit(main())"
    return [sys.executable, "-P", "-c", script, *arguments]


def _module(name: str, *arguments: str | Path) -> list[str | Path]:
    return [sys.executable, "-m", name, *arguments]


def _lacking(scratch: Path, module: str) -> str:
    """Return the module's name if it is missing. A mere folder of that name has no origin."""
    spec = PathFinder.find_spec(module, [str(scratch / "packages"), *sys.path])
    return "" if spec and spec.origin else module


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the step ends too.
    sys.exit(main())
