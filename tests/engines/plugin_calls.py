"""Calls of `enqueue` that the Python and the C++ plugins must answer alike."""

LINEAR, HWC, HWC8 = "LINEAR", "HWC", "HWC8"

# The op and its `layout`; then, for inputs and outputs, TensorRT's channels and formats and the
# kernel's (channels, pitch).
ENQUEUES = [
    ("Correlation", 0, (12, 12, 49), (LINEAR,) * 3, [(12, 0), (12, 0), (49, 0)]),
    ("Correlation", 0, (12, 12, 49), (HWC8,) * 3, [(12, 16), (12, 16), (49, 56)]),
    ("Correlation", 1, (12, 12, 49), (HWC,) * 3, [(12, 12), (12, 12), (49, 49)]),
    ("Correlation", 1 + 2 + 4, (12, 12, 56), (LINEAR, HWC, HWC), [(12, 12), (12, 12), (49, 56)]),
    ("Correlation", 1 + 8, (12, 12, 49), (HWC, LINEAR, HWC), [(12, 12), (12, 12), (49, 49)]),
    ("Warp", 1 + 16, (12, 2, 12), (HWC, LINEAR, LINEAR), [(12, 12), (2, 0), (12, 12)]),
    (
        "ComposeFlowWarp",
        1 + 32,
        (12, 2, 2, 12, 2),
        (HWC, LINEAR, HWC8, LINEAR, LINEAR),
        [(12, 12), (2, 0), (2, 8), (12, 12), (2, 0)],
    ),
]

# The op, the fields of its node or engine, and the kernel's option. Older engines lack some fields.
OPTIONS = [
    ("Correlation", {}, 1),
    ("Correlation", {"negative_slope": 0.25}, 0.25),
    ("Warp", {}, 0),
    ("Warp", {"zero_padding": 1}, 1),
    ("Warp", {"zero_padding": 1, "align_corners": 1}, 1),
    ("Warp", {"align_corners": 0}, 2),
    ("Warp", {"zero_padding": 1, "align_corners": 0}, 3),
    ("ComposeFlow", {}, 0),
    ("ComposeFlow", {"align_corners": 0}, 2),
    ("ComposeFlowWarp", {"doubles": 1}, 0),
    ("ComposeFlowWarp", {"zero_padding": 1, "align_corners": 0}, 3),
]
