"""Computing at export whatever does not depend on the photos."""

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common as passes

from metafit.export.graph import tidy

_LARGEST_FOLDED = 2**26  # elements; well above the sampling grid of any allowed size


def fold_constants(model: ir.Model) -> None:
    """Afterwards every node depends on an input, and every constant is an initializer."""
    onnxscript.optimizer.fold_constants_ir(
        model,
        onnx_shape_inference=True,
        input_size_limit=_LARGEST_FOLDED,
        output_size_limit=_LARGEST_FOLDED,
        should_fold=lambda _: True,
    )
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    tidy(model)
