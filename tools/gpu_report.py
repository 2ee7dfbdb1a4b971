"""Test and time metafit on this machine's GPU, and write one report that is fit to send us."""

import argparse
import getpass
import importlib.metadata
import importlib.util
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
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PARTS = ("job", "tests", "engines", "sanitizer", "races", "kernels", "bundles", "peers")
MEANS = {
    "tensorrt": "FP16 engines of TensorRT",
    "tensorrt-rtx": "FP16 engines of TensorRT-RTX",
    "onnxruntime-cuda": "an FP16 bundle on ONNX Runtime's CUDA provider",
    "pytorch": "PyTorch's FP16 convolutions, metafit's three kernels and a CUDA graph",
}
JOB = "Main job"
PROBE = """
import sys
try:
    from metafit.plugins.driver import check_driver, open_device
    check_driver(sys.argv[1])
    print(open_device())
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


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/gpu-report.md"))
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--backend", choices=MEANS, help="default: the first that is installed")
    parser.add_argument("--minutes", type=float, default=9, help="for each part (default: 9)")
    options = parser.parse_args(arguments)
    backend = options.backend or next((name for name in MEANS if not lacking(name)), "pytorch")
    extra = {"pytorch": "kernels", "onnxruntime-cuda": "cuda"}.get(backend, backend)
    outcome, gpu = run(Step("GPU", [sys.executable, "-c", PROBE, extra]), 120)
    if outcome != "passed":
        print(f"Nothing was run: {gpu.strip() or outcome}", file=sys.stderr)
        return 1
    means = f"Path: {MEANS[backend]}."
    if backend == "pytorch" and not options.backend:
        means += f" No engine is built, for want of {lacking('tensorrt')}."
    print(means)
    outcomes: dict[str, str] = {}
    sections = [_section("Machine", f"{gpu}{_machine()}")]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    pictures = options.output.absolute().with_name(f"{options.output.stem}-pictures")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        steps = parts(backend, scratch, pictures)
        for part in options.only:
            deadline = time.monotonic() + 60 * options.minutes
            for step in (step for step in steps[part] if step.title not in outcomes):
                sections.append(attempt(step, outcomes, deadline))
                # After every step, so that an interrupted run leaves what it has.
                rows = "".join(f"| {title} | {result} |\n" for title, result in outcomes.items())
                report = (
                    f"# metafit GPU report\n\n{means}\n{JOB}: {outcomes.get(JOB, 'not run')}.\n\n"
                    f"| Step | Result |\n|---|---|\n{rows}{''.join(sections)}"
                )
                options.output.write_text(anonymous(report, scratch), encoding="utf-8")
    print(f"wrote {options.output}" + (f" and {pictures}" if outcomes.get(JOB) == "passed" else ""))
    return int(any(outcome.startswith("failed") for outcome in outcomes.values()))


def lacking(backend: str) -> str:
    """What this environment still needs, to build and run with that back end."""
    if backend == "pytorch":
        return _lacking("torch")
    building = ["torch", "onnxscript", "onnxruntime", "safetensors"]
    building += ["msgspec", "scipy", "cv2", "PIL", "tqdm"]
    if backend == "onnxruntime-cuda":
        return _lacking(*building) or _lacking_ort()
    return _lacking(backend.replace("-", "_")) or _lacking(*building, "polygraphy")


def parts(backend: str, scratch: Path, pictures: Path) -> dict[str, list[Step]]:
    """Each can run alone, and builds at most one full-size bundle."""
    weights, no_bundles = scratch / "weights", "TensorRT or onnxruntime-gpu"
    lacks = no_bundles if backend == "pytorch" else lacking(backend)
    checkpoint = Step("Checkpoint", _module("tools.job_inputs", weights), lacking(backend))

    def build(title: str, bundle: Path, *options: str) -> Step:
        options = ("--backend", backend, "--precision", "fp16", "--pose", "none", *options)
        command = _command("export", "build", weights, *options, "-o", bundle)
        return Step(title, command, lacks, checkpoint.title)

    def bench(title: str, bundle: Path, built: Step, *options: str | Path) -> Step:
        return Step(title, _command("bench", "--engine", bundle, *options), lacks, built.title)

    single, batched = scratch / "single", scratch / "batched"
    built = build("Build", single)
    built_batched = build("Build for batches", batched, "--max-batch", "8")
    job = _module("tools.main_job", weights, "-o", pictures)
    if backend == "pytorch":
        job_steps = [Step(JOB, job, after=checkpoint.title)]
    else:
        job_steps = [built, Step(JOB, [*job, "--engine", single], after=built.title)]

    pytest = _module("pytest", "-m", "gpu", "-q", "--tb=short", "--color=no")
    pytest += ["-p", "no:cacheprovider", f"--basetemp={scratch / 'pytest'}"]
    pytest.append("--continue-on-collection-errors")  # One file may need an absent library.
    plain = [*pytest, "tests/kernels", "tests/gpu", f"--ignore={ENGINE_TESTS}"]
    engines = [*pytest, ENGINE_TESTS, "-k"]
    engines.append("onnxruntime" if backend == "onnxruntime-cuda" else "not onnxruntime")
    library = {"METAFIT_TEST_TENSORRT": backend}

    def sanitized(tool: str, tests: Sequence[str | Path]) -> Step:
        # Some tests make the driver refuse a call on purpose.
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        sanitizer += ["--report-api-errors=no", "--show-backtrace=device"]
        absent = _lacking("pytest") if shutil.which(sanitizer[0]) else sanitizer[0]
        return Step(f"compute-sanitizer {tool}", [*sanitizer, *tests], absent)

    return {
        "job": [checkpoint, *job_steps],
        "tests": [Step("Kernels, buffers and graphs", plain, _lacking("pytest"))],
        "engines": [Step("Small bundles", engines, lacks or _lacking("pytest"), "", library)],
        "sanitizer": [sanitized("memcheck", plain)],
        "races": [sanitized("racecheck", [*pytest, "tests/kernels"])],
        "kernels": [Step("Kernel benchmark", _module("benchmarks.kernels"), _lacking("torch"))],
        "bundles": [
            checkpoint,
            built_batched,
            bench("One pair", batched, built_batched),
            bench("One pair, encodings reused", batched, built_batched, "--reuse", "both"),
            bench("Batches of 8", batched, built_batched, "--batch", "8"),
        ],
        "peers": [checkpoint, built, bench("Peers", single, built, "--compare", weights)],
    }


def attempt(step: Step, outcomes: dict[str, str], deadline: float) -> str:
    """Run a step if it can run, note and print its outcome, and return its section."""
    print(f"{step.title}: ", end="", flush=True)
    if step.lacks or outcomes.get(step.after, "passed") != "passed":
        outcomes[step.title] = f"not run: needs {step.lacks or repr(step.after)}"
        print(outcomes[step.title])
        return ""
    start = time.monotonic()
    outcomes[step.title], output = run(step, deadline - start)
    ending = f"{outcomes[step.title]}, {time.monotonic() - start:.0f} s"
    print(f"{ending}\n{output.rstrip()}" if step.title == JOB else ending)
    return _section(step.title, f"$ {shlex.join(map(str, step.command))}\n{output}\n{ending}")


def run(step: Step, seconds: float) -> tuple[str, str]:
    """The outcome and the output. The checkout's own source is used, installed or not."""
    path = [str(CHECKOUT / "src"), os.environ.get("PYTHONPATH", "")]
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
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
        output = log.read()
    if outcome == "passed" and re.search(r"^\d+ skipped[^=\n]* in [\d.]+s", output, re.MULTILINE):
        outcome = "not run: every test was skipped"
    return outcome, output


def anonymous(text: str, scratch: Path) -> str:
    """Without this machine's folders, its name or its user's."""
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


def _machine() -> str:
    lines = [f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"]
    query = "--query-gpu=name,driver_version,memory.total,power.limit,clocks.max.sm"
    for command in (["nvidia-smi", query, "--format=csv"], ["git", "rev-parse", "HEAD"]):
        if shutil.which(command[0]):
            done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
            lines += done.stdout.splitlines()
    installed = {f"{found.name} {found.version}" for found in importlib.metadata.distributions()}
    return "\n".join(lines + sorted(filter(PACKAGES.search, installed)))


def _section(title: str, output: str) -> str:
    lines = output.splitlines()
    if len(lines) > MAX_LINES:
        lines = [*lines[: MAX_LINES // 2], "[...]", *lines[-MAX_LINES // 2 :]]
    return f"\n## {title}\n\n" + "".join(f"    {line}\n" for line in lines)


def _command(module: str, *arguments: str | Path) -> list[str | Path]:
    script = f"from metafit.cli.{module} import main; raise SystemExit(main())"
    return [sys.executable, "-c", script, *arguments]


def _module(name: str, *arguments: str | Path) -> list[str | Path]:
    return [sys.executable, "-m", name, *arguments]


def _lacking(*modules: str) -> str:
    """A mere folder of a library's name imports too, but has no origin."""
    specs = {module: importlib.util.find_spec(module) for module in modules}
    return ", ".join(module for module, spec in specs.items() if not (spec and spec.origin))


def _lacking_ort() -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("onnxruntime-gpu")
        return ""
    return "onnxruntime-gpu"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the step ends too.
    sys.exit(main())
