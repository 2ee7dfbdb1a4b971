"""Launches to test, with float64 answers. The emulator and real GPUs run the same ones."""

import zlib
from dataclasses import dataclass

import numpy as np

from metafit.plugins import plan
from metafit.plugins.tensors import DeviceTensor, Operation, Sampling, Step, result_shape

WILD = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e10, -1e10, 1.0, -1.0]


def correlate(a, b, negative_slope):
    windows = np.lib.stride_tricks.sliding_window_view(_pad(b), (7, 7), axis=(2, 3))
    mean = np.einsum("ncyx,ncyxij->nijyx", a, windows) / a.shape[1]
    return np.where(mean < 0, mean * negative_slope, mean).reshape(len(a), 49, *a.shape[2:])


def gradient(upstream, other, of_b):
    """By scattering for `b`, where the kernel gathers."""
    height, width = other.shape[2:]
    padded = _pad(other)
    grad_a, grad_b = np.zeros_like(other), np.zeros_like(padded)
    for d in range(49):
        near = np.s_[:, :, d // 7 : d // 7 + height, d % 7 : d % 7 + width]
        grad_a += upstream[:, [d]] * padded[near]
        grad_b[near] += upstream[:, [d]] * other
    return (grad_b[:, :, 3:-3, 3:-3] if of_b else grad_a) / other.shape[1]


def warp(features, flow, option):
    """As a sum over all pixels under a tent, so that it has no indices to get wrong."""
    sampling = Sampling(int(option))

    def tent(grid, size):
        first, last = (-0.5, size - 0.5) if Sampling.UNALIGNED in sampling else (0, size - 1)
        share = (np.nan_to_num(grid, nan=-1e9, posinf=1e9, neginf=-1e9) + 1) / 2
        position = first + share * (last - first)
        position[~np.isfinite(grid) & (first == last)] = -1e9  # Infinity times zero is NaN.
        if Sampling.ZERO_PADDING not in sampling:
            position = position.clip(0, size - 1)
        return np.maximum(0, 1 - abs(position[..., None] - np.arange(size)))

    rows, columns = tent(flow[:, 1], features.shape[2]), tent(flow[:, 0], features.shape[3])
    return np.einsum("nyxi,nyxj,ncij->ncyx", rows, columns, features, optimize=True)


def compose_flow(flow, offset, option):
    sizes = np.array(flow.shape[:1:-1]).reshape(2, 1, 1)
    with np.errstate(all="ignore"):
        grid = (np.indices(flow.shape[2:])[::-1] + offset) / ((sizes - 1) / 2) - 1
    return warp(flow, grid, int(option) & Sampling.UNALIGNED)


def resized(flow, size):
    """Bilinear, with corners not aligned."""
    centres = [(2 * np.arange(extent) + 1) / extent - 1 for extent in size[::-1]]
    grid = np.broadcast_to(np.meshgrid(*centres), (len(flow), 2, *size))
    return warp(flow, grid, Sampling.UNALIGNED)


def _pad(array):
    return np.pad(array, [(0, 0), (0, 0), (3, 3), (3, 3)])


REFERENCES = {
    Operation.CORRELATION: correlate,
    Operation.GRADIENT: gradient,
    Operation.WARP: warp,
    Operation.COMPOSE_FLOW: compose_flow,
    Operation.COMPOSE_WARP: warp,
}


class Buffer:
    """A tensor in host memory, `shift` elements past a 16-byte boundary, with NaN as padding."""

    def __init__(self, values, dtype, layout, shift):
        batch, channels, height, width = values.shape
        pitch = {"planar": 0, "dense": channels, "hwc8": -(-channels // 8) * 8}.get(layout, layout)
        size = batch * (pitch or channels) * height * width
        room = np.full(size + shift + 8, np.nan, dtype)
        self.flat = room[-room.ctypes.data % 16 // room.itemsize + shift :][:size]
        if pitch:
            stored = self.flat.reshape(batch, height, width, pitch).transpose(0, 3, 1, 2)
        else:
            stored = self.flat.reshape(values.shape)
        self.values, self.padding = stored[:, :channels], stored[:, channels:]
        with np.errstate(over="ignore"):
            self.values[:] = values
        self.tensor = DeviceTensor(self.flat.ctypes.data, values.shape, dtype, pitch)

    def wide(self):
        return self.values.astype(np.float64)


@dataclass(frozen=True)
class Case:
    kernel: str
    shape: tuple  # Of the features.
    layouts: tuple  # Of both inputs and the result: "planar", "dense", "hwc8" or a pitch.
    option: float = 0.0
    shifts: tuple = (0, 0, 0)
    step: tuple = ()  # The offset's type and layout, and the new flow's scale and layout.

    def __str__(self):
        parts = (
            self.kernel,
            "x".join(map(str, self.shape)),
            *self.layouts,
            self.option,
            *self.step,
        )
        return "-".join(map(str, parts)) + ("-shifted" if any(self.shifts) else "")

    @property
    def operation(self):
        return next(operation for operation in Operation if self.kernel.startswith(operation))

    def buffers(self):
        random = np.random.default_rng(zlib.crc32(str(self).encode()))
        batch, _, height, width = self.shape
        first, second = random.standard_normal((2, *self.shape))
        dtypes = ["float32" if self.kernel.endswith("f32") else "float16"] * 3
        if self.operation is Operation.GRADIENT:
            first = random.standard_normal((batch, 49, height, width))
        elif self.operation in (Operation.WARP, Operation.COMPOSE_WARP):
            second, dtypes[1] = (
                random.uniform(-1.3, 1.3, (batch, 2, height + 2, width + 1)),
                "float32",
            )
        elif self.operation is Operation.COMPOSE_FLOW:
            second, dtypes[0], dtypes[2] = 3 * second, "float32", "float32"
        if self.operation in (Operation.WARP, Operation.COMPOSE_FLOW):
            _make_some_wild(second, random)
        flow, step = second, []
        if self.step:
            offset_type, offset_layout, scale, flow_layout = self.step
            offset = _make_some_wild(3 * random.standard_normal(second.shape), random)
            flow = np.full(np.multiply(second.shape, (1, 1, scale, scale)), np.nan)
            step = [
                Buffer(offset, offset_type, offset_layout, self.shifts[1]),
                Buffer(flow, "float32", flow_layout, self.shifts[1]),
            ]
        poison = np.full(result_shape(self.operation, first.shape, flow.shape), np.nan)
        return [*map(Buffer, (first, second, poison), dtypes, self.layouts, self.shifts), *step]

    def check(self, machine):
        """Launch on `machine`, hold the results against the reference, and return their bytes."""
        first, second, result, *step = buffers = self.buffers()
        tensors = [buffer.tensor for buffer in buffers[:3]]
        # Claim a chip of the size for which the plan picks this kernel.
        kernel = plan.KERNELS[self.kernel]
        multiprocessors = 2 * kernel.blocks(result.tensor)
        assert plan.choose(self.operation, *tensors, multiprocessors) == kernel
        described = Step(*(buffer.tensor for buffer in step)) if step else None
        machine.launch(self.operation, *tensors, self.option, multiprocessors, described)

        if step:
            offset, flow = step
            composed = compose_flow(second.wide(), offset.wide(), self.option)
            self._compare(flow, resized(composed, flow.values.shape[2:]))
            second = flow
        self._compare(result, REFERENCES[self.operation](first.wide(), second.wide(), self.option))
        return b"".join(buffer.flat.tobytes() for buffer in buffers[2::2])

    def _compare(self, result, expected):
        # One rounding to the result's type, on top of FP32 arithmetic. In sampling, that is mostly
        # the position's error, which grows with the image.
        sampled = self.operation not in (Operation.CORRELATION, Operation.GRADIENT)
        np.testing.assert_allclose(
            result.wide(),
            expected,
            rtol=float(np.finfo(result.values.dtype).eps) / 2,
            atol=1e-6 * max(self.shape[2:]) + 1e-6 if sampled else 4e-6,
            equal_nan=False,
        )
        assert (result.padding == 0).all()


def _make_some_wild(values, random):
    wild = random.random(values.shape) < 0.1
    values[wild] = random.choice(WILD, wild.sum())
    return values


LAYOUTS = ("planar", "dense", "hwc8")
PLANAR, DENSE, HWC8 = ((layout,) * 3 for layout in LAYOUTS)

# Sizes cross a tile's edge on both axes. Channels end inside a step, and outlast the pipeline.
TENSOR_CORE_CASES = [
    Case("correlation_mma_large", (1, 72, 9, 19), HWC8, 0.1),
    Case("correlation_mma_large", (2, 8, 3, 5), DENSE, 1.0),
    Case("correlation_mma_large", (1, 32, 8, 16), (48, 40, "planar"), 0.0),
    Case("correlation_mma_medium", (1, 136, 5, 11), HWC8, 0.1),
    Case("correlation_mma_medium", (2, 16, 6, 9), (24, "hwc8", 64), 1.0),
    Case("correlation_mma_medium", (1, 8, 7, 3), HWC8, 0.1, (0, 0, 1)),
    Case("correlation_mma_small", (1, 256, 8, 6), HWC8, 0.1),
    Case("correlation_mma_small", (2, 264, 2, 11), (272, "hwc8", "planar"), 1.0),
    Case("correlation_mma_small", (1, 8, 1, 1), ("hwc8", "hwc8", 70), 0.1),
    Case("correlation_mma_tiny", (1, 256, 8, 6), HWC8, 0.1),
    Case("correlation_mma_tiny", (2, 264, 2, 5), (272, "hwc8", "planar"), 1.0),
    Case("correlation_mma_tiny", (1, 8, 1, 11), ("hwc8", "hwc8", "dense"), 0.1),
]


def _for_type(t):
    return [
        Case(f"correlation_large_{t}", (1, 11, 9, 36), PLANAR, 0.1),
        Case(f"correlation_large_{t}", (2, 5, 3, 35), ("hwc8", "planar", "hwc8"), 1.0),
        Case(f"correlation_large_{t}", (1, 12, 4, 8), DENSE, 0.1, (1, 2, 3)),
        Case(f"correlation_medium_{t}", (1, 20, 10, 19), HWC8, 0.1),
        Case(f"correlation_medium_{t}", (2, 9, 5, 20), PLANAR, 1.0, (1, 3, 2)),
        Case(f"correlation_medium_{t}", (1, 3, 2, 21), ("planar", "dense", "planar"), 0.0),
        Case(f"correlation_small_{t}", (2, 70, 2, 9), PLANAR, 0.1),
        Case(f"correlation_small_{t}", (1, 1, 1, 1), HWC8, 1.0, (1, 1, 1)),
        Case(f"correlation_small_{t}", (1, 5, 5, 3), ("dense", "hwc8", "dense"), 0.1),
        *(
            case
            for of_b in (0.0, 1.0)
            for case in (
                Case(f"gradient_{t}", (1, 11, 9, 36), PLANAR, of_b),
                Case(f"gradient_{t}", (2, 70, 3, 5), HWC8, of_b),
                Case(f"gradient_{t}", (1, 6, 5, 7), ("planar", "dense", 21), of_b, (1, 1, 1)),
            )
        ),
        *(
            case
            for sampling in (0.0, 1.0, 2.0, 3.0)
            for case in (
                Case(f"warp_vector_{t}", (2, 141, 5, 9), ("hwc8", "planar", "hwc8"), sampling),
                Case(f"warp_vector_{t}", (1, 3, 4, 6), ("hwc8", "hwc8", 24), sampling),
                Case(f"warp_scalar_{t}", (2, 11, 5, 34), PLANAR, sampling),
                Case(f"warp_scalar_{t}", (1, 3, 6, 4), HWC8, sampling, (1, 0, 0)),
                Case(f"warp_scalar_{t}", (1, 1, 1, 1), ("planar", "dense", "hwc8"), sampling),
            )
        ),
        *(
            case
            for sampling in (0.0, 2.0)
            for case in (
                Case(f"compose_flow_{t}", (2, 2, 7, 35), ("planar", "hwc8", "planar"), sampling),
                Case(
                    f"compose_flow_{t}",
                    (1, 2, 8, 6),
                    ("dense", "planar", "hwc8"),
                    sampling,
                    (1, 1, 1),
                ),
                Case(f"compose_flow_{t}", (1, 2, 1, 3), PLANAR, sampling),
            )
        ),
        *(
            Case(f"compose_warp_{kind}_{t}", shape, layouts, sampling, step=step)
            for kind, shape, layouts in (
                ("vector", (2, 141, 3, 9), ("hwc8", "planar", "hwc8")),
                ("scalar", (2, 11, 3, 33), ("planar", "dense", "planar")),
            )
            for sampling, step in (
                (0.0, ("float16", "dense", 1, "planar")),
                (2.0, ("float16", "hwc8", 2, "planar")),
                (1.0, ("float32", "planar", 2, "hwc8")),
                (3.0, ("float32", "planar", 1, "dense")),
            )
        ),
    ]


CASES = [*TENSOR_CORE_CASES, *_for_type("f16"), *_for_type("f32")]


def random_case(seed):
    """Any operation, size, layouts and alignment, on any kernel that the plan might choose."""
    random = np.random.default_rng(seed)
    name = str(random.choice(list(plan.KERNELS)))
    channels = 2 if "compose_flow" in name else int(random.integers(1, 20))
    if "mma" in name:
        channels = 8 * (channels // 3 + 1)
    # Wide enough that the smaller tiles make more blocks than the larger.
    narrowest = 17 if "medium" in name else 3 if "tiny" in name else 1
    in_strips = "small" in name or "tiny" in name
    height, width = random.integers((1, narrowest), (4, 12) if in_strips else (11, 24))
    layouts = [str(layout) for layout in random.choice(LAYOUTS, 3)]
    shifts = [int(shift) for shift in random.choice([0, 0, 1, 2], 3)]
    if "mma" in name or "vector" in name:
        for aligned in (0, 1) if "mma" in name else (0, 2):
            layouts[aligned], shifts[aligned] = "hwc8", 0
    else:
        shifts[0] |= layouts[0] != "planar"  # Or else a faster kernel would be chosen.
    shape = (int(random.integers(1, 3)), channels, int(height), int(width))
    option = random.integers(4 if name.startswith(("warp", "compose")) else 2)
    choices = (["float16", "float32"], LAYOUTS, [1, 2], LAYOUTS) if "compose_warp" in name else ()
    step = tuple(random.choice(each).item() for each in choices)
    return Case(name, shape, tuple(layouts), float(option), tuple(shifts), step)
