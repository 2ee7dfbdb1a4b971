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
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PARTS = ("tests", "sanitizer", "kernels", "bundles")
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
    parser.add_argument("--minutes", type=float, default=30, help="for each step (default: 30)")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        probe = "from metafit.plugins.driver import open_device; print(open_device())"
        outcome, gpu = run(Step("GPU", [sys.executable, "-c", probe]), options.minutes)
        if outcome != "passed":
            print(f"Nothing was run: {gpu.strip().splitlines()[-1]}", file=sys.stderr)
            return 1
        outcomes: dict[str, str] = {}
        sections = [_section("Machine", f"{gpu}{_machine()}")]
        options.output.parent.mkdir(parents=True, exist_ok=True)
        for step in steps(options.only, scratch):
            print(f"{step.title}: ", end="", flush=True)
            start = time.monotonic()
            if step.lacks or outcomes.get(step.after, "passed") != "passed":
                outcome = f"not run: needs {step.lacks or repr(step.after)}"
            else:
                outcome, output = run(step, options.minutes)
                command = shlex.join(map(str, step.command))
                took = f"{time.monotonic() - start:.0f} s"
                sections.append(_section(step.title, f"$ {command}\n{output}\n{outcome}, {took}"))
            print(outcome)
            outcomes[step.title] = outcome
            # After every step, so that an interrupted run leaves what it has.
            rows = "".join(f"| {title} | {result} |\n" for title, result in outcomes.items())
            report = (
                f"# metafit GPU report\n\n| Step | Result |\n|---|---|\n{rows}{''.join(sections)}"
            )
            options.output.write_text(anonymous(report, scratch), encoding="utf-8")
    print(f"wrote {options.output}")
    return int(any(outcome.startswith("failed") for outcome in outcomes.values()))


def steps(parts: Sequence[str], scratch: Path) -> Iterator[Step]:
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--color=no"]
    pytest += ["-p", "no:cacheprovider", f"--basetemp={scratch / 'pytest'}"]
    plain = [*pytest, "tests/kernels", "tests/gpu", f"--ignore={ENGINE_TESTS}"]
    if "tests" in parts:
        yield Step("Kernels, buffers and graphs", plain, _lacking("pytest"))
        for library in ("tensorrt", "tensorrt-rtx"):
            lacks = _lacking("pytest", library.replace("-", "_"), "polygraphy")
            command = [*pytest, ENGINE_TESTS, "-k", "not onnxruntime"]
            chosen = {"METAFIT_TEST_TENSORRT": library}
            yield Step(f"Tests on {library}", command, lacks, environment=chosen)
        command = [*pytest, ENGINE_TESTS, "-k", "onnxruntime"]
        yield Step("Tests on onnxruntime-cuda", command, _lacking("pytest") or _lacking_ort())
    if "sanitizer" in parts:
        lacks = _lacking("pytest") if shutil.which("compute-sanitizer") else "compute-sanitizer"
        for tool, tests in ("memcheck", plain), ("racecheck", [*pytest, "tests/kernels"]):
            # Some tests make the driver refuse a call on purpose.
            sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
            sanitizer += ["--report-api-errors=no", "--show-backtrace=device"]
            yield Step(f"compute-sanitizer {tool}", [*sanitizer, *tests], lacks)
    if "kernels" in parts:
        yield Step(
            "Kernel benchmark", [sys.executable, "-m", "benchmarks.kernels"], _lacking("torch")
        )
    if "bundles" in parts:
        lacking = {
            "tensorrt": _lacking("tensorrt", "polygraphy"),
            "tensorrt-rtx": _lacking("tensorrt_rtx", "polygraphy"),
            "onnxruntime-cuda": _lacking_ort(),
        }
        yield from bundle_steps(lacking, scratch)


def bundle_steps(lacking: Mapping[str, str], scratch: Path) -> Iterator[Step]:
    """For each back end, the full-size network with random weights: built, timed and compared."""
    weights, made = scratch / "weights", "Full-size checkpoint"
    lacks = _lacking("torch", "onnxscript") or ("a GPU back end" if all(lacking.values()) else "")
    yield Step(made, [sys.executable, "tests/gpu/full_size_checkpoint.py", weights], lacks)
    for backend, lacks in lacking.items():
        bundle, built = scratch / backend, f"Build for {backend}"
        options = ["--backend", backend, "--max-batch", "8"]
        yield Step(built, _command("export", "build", weights, *options, "-o", bundle), lacks, made)
        if not lacks:
            for label, extra in [
                ("one pair", []),
                ("one pair, encodings reused", ["--reuse", "both"]),
                ("batches of 8", ["--batch", "8"]),
                ("beside its peers", ["--compare", str(weights)]),
            ]:
                bench = _command("bench", "--engine", bundle, *extra)
                yield Step(f"{backend}: {label}", bench, after=built)


def run(step: Step, minutes: float) -> tuple[str, str]:
    """The outcome and the output. The checkout's own source is used, installed or not."""
    path = [str(CHECKOUT / "src"), str(CHECKOUT / "tests"), os.environ.get("PYTHONPATH", "")]
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            status = subprocess.run(
                step.command,
                cwd=CHECKOUT,
                env={**os.environ, **settings, **step.environment},
                stdout=log,
                stderr=log,
                timeout=60 * minutes,
            ).returncode
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"failed: stopped after {minutes:g} minutes"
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


def _lacking(*modules: str) -> str:
    return ", ".join(module for module in modules if not importlib.util.find_spec(module))


def _lacking_ort() -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("onnxruntime-gpu")
        return ""
    return "onnxruntime-gpu"


if __name__ == "__main__":
    sys.exit(main())
