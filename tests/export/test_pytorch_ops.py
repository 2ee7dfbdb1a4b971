"""The ops that work out their own shapes, on seeded operands, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import Draft, assert_calibration_agrees


def ints(*values):
    return np.array(values, np.int64)


def slicing(random, dims):
    starts, ends = random.integers(-9, 9, (2, 2))
    steps = random.choice([-3, -1, 1, 2], 2)
    starts = np.maximum(starts, -np.take(dims, [1, -1]))  # Below that, ONNX and Python differ.
    return "Slice", (starts, ends, ints(1, -1), steps), {}


def gathering(random, dims):
    axis = int(random.integers(-4, 4))
    indices = random.integers(-dims[axis], dims[axis], (2, 3)[: random.integers(3)])
    return "Gather", (np.asarray(indices),), {"axis": axis}


def gathering_nd(random, dims):
    batch_dims = int(random.integers(3))
    sizes = np.array(dims[batch_dims : batch_dims + 2])
    indices = random.integers(-sizes, sizes, (*dims[:batch_dims], 3, 2, 2))
    return "GatherND", (indices,), {"batch_dims": batch_dims}


def unsqueezing(random, dims):
    return "Unsqueeze", (random.permutation(6)[:2] - 6 * random.integers(2, size=2),), {}


def pooling(random, dims):
    strides, pads = random.integers(1, 4, 2).tolist(), random.integers(0, 2, 4).tolist()
    settings = {"strides": strides, "pads": pads, "ceil_mode": int(random.integers(2))}
    return "MaxPool", (), {"kernel_shape": [2, 3], **settings}


def to_space(random, dims):
    return "DepthToSpace", (), {"blocksize": 2, "mode": str(random.choice(["DCR", "CRD"]))}


def reshaping(random, dims):
    return [
        ("Reshape", (ints(0, -1, 2, dims[3]),), {}),
        ("Expand", (ints(2, 1, 1, 1, dims[3]),), {}),
        ("Flatten", (), {"axis": int(random.integers(-4, 5))}),
        ("Round", (), {}),
        ("LayerNormalization", tuple(random.random((2, *dims[2:]), np.float32)), {"axis": 2}),
    ][random.integers(5)]


@pytest.mark.parametrize(
    "draw", [slicing, gathering, gathering_nd, unsqueezing, pooling, to_space, reshaping]
)
def test_an_op_gives_what_onnx_runtime_does(draw):
    for seed in range(16):
        draft = Draft(seed)
        dims = (*draft.sizes(1), 8, *draft.sizes(2, low=3))
        op_type, operands, attributes = draw(draft.random, dims)
        result = draft.add(op_type, draft.input("x", *dims), *operands, **attributes)
        assert_calibration_agrees(draft.model(result))
