"""What the compiler made of each kernel, read from the disassembly. Needs no GPU.

python -m benchmarks.kernel_resources [--sm 90]
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from metafit.errors import BackendError, MetafitError
from metafit.plugins import compiler, convolution, plan

KERNELS = plan.KERNELS | {tile.kernel.name: tile.kernel for tile in convolution.TILES}


def find_tool(name: str) -> str | None:
    """Find a CUDA binary utility, in its wheel or else in a toolkit on the path."""
    wheels = [str(folder) for root in sys.path for folder in Path(root).glob("nvidia/*/bin")]
    return shutil.which(name, path=os.pathsep.join([*wheels, *os.get_exec_path()]))


def resources(cubin: bytes) -> dict[str, dict[str, int]]:
    """Read each kernel's registers, and its stack and local bytes, which show spills."""
    listing = _inspect("cuobjdump", "--dump-resource-usage", cubin)
    return {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        for name, line in re.findall(r"Function (\w+):\s+(.*)", listing)
    }


def instructions(cubin: bytes) -> dict[str, Counter[str]]:
    """Count each kernel's opcodes."""
    parts = re.split(r"^\.text\.(\w+):", _inspect("nvdisasm", "--print-code", cubin), flags=re.M)
    return {
        name: Counter(re.findall(r"/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", code))
        for name, code in zip(parts[1::2], parts[2::2], strict=True)
    }


def widest(opcodes: Counter[str], *families: str) -> int:
    """Return the most bytes that one thread moves with one instruction of these families."""
    sizes = {"128": 16, "64": 8, "U16": 2}
    return max(
        next((sizes[part] for part in modifiers if part in sizes), 4)
        for family, *modifiers in (opcode.split(".") for opcode in opcodes)
        if family in families
    )


def table(sm: int) -> str:
    lines = [
        "| Kernel | Threads | Registers | Spilled | Shared | Widest load | Widest store "
        "| Tensor-core and asynchronous instructions |",
        "|---|--:|--:|--:|--:|--:|--:|---|",
    ]
    used: dict[str, dict[str, int]] = {}
    opcodes: dict[str, Counter[str]] = {}
    for source in {kernel.source for kernel in KERNELS.values()}:
        cubin = compiler.cached_cubin(source, sm)
        used |= resources(cubin)
        opcodes |= instructions(cubin)
    for name, kernel in KERNELS.items():
        special = [
            f"{count} `{opcode}`"
            for opcode, count in sorted(opcodes[name].items())
            if opcode.startswith(("HMMA", "LDSM", "LDGSTS"))
        ]
        cells = (
            *(f"`{name}`", kernel.threads, used[name]["REG"]),
            *(used[name]["STACK"] + used[name]["LOCAL"], kernel.shared_bytes),
            *(widest(opcodes[name], "LDG", "LDGSTS"), widest(opcodes[name], "STG")),
            ", ".join(special),
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _inspect(tool: str, option: str, cubin: bytes) -> str:
    program = find_tool(tool)
    if program is None:
        raise BackendError(f"{tool} was not found: pip install nvidia-cuda-{tool}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([program, option, path], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Registers, memory and instructions by kernel.")
    parser.add_argument("--sm", type=int, default=90, help="compute capability (default: 90)")
    sm = parser.parse_args().sm
    try:
        major, minor = compiler.version()
        print(f"SM {sm}, NVRTC {major}.{minor}. Sizes are in bytes.\n\n{table(sm)}")
    except MetafitError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
