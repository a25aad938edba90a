"""The part of a target that needs code: where quantizers go, graph rewrites, and running."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import onnx_ir as ir

from ptqflow.backends.ort import fusions
from ptqflow.backends.package import Package
from ptqflow.calibration.result import Statistics
from ptqflow.core.plan import Assignment, Plan, Precision
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.core.time_table import TimeTable
from ptqflow.data.samples import Samples
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.runtime.session import Arithmetic
from ptqflow.runtime.toolchain import Toolchain

# Returns the number of elements in a tensor.
Size = Callable[[ir.Value], float]
# Each activation's scale and zero point, separately for the 8-bit and the 16-bit nodes that use it.
ActivationParams = Mapping[Precision, dict[ir.Value, QuantParams]]


@dataclass
class Quantizers:
    """The quantizers (Q/DQ pairs) that one node needs if it runs on integers."""

    inputs: list[ir.Value]
    # Empty if the kernel writes floats.
    outputs: list[ir.Value]
    # The constant operands that are quantized like activations.
    constants: list[ir.Value] = field(default_factory=list)

    # The positions of inputs that have 8 bits even when the node runs in 16.
    inputs_8bit: tuple[int, ...] = ()
    # The type and symmetry that the kernel demands of an input, whatever the settings say.
    input_schemes: dict[ir.Value, Scheme] = field(default_factory=dict)
    # True if the outputs must have the scale and zero point of the first input, as in a Reshape.
    keeps_qparams: bool = False
    # Returns the output's scale and zero point, where the kernel dictates them.
    fixed_qparams: Callable[[Scheme], QuantParams | None] = lambda scheme: None
    # Rewrites the node, for example a HardSigmoid into an Add, just before its output is quantized.
    # Takes the parameters of the output's DequantizeLinear, and returns its QuantizeLinear's.
    rewrite: Callable[[edit.Editor, ir.Node, QuantParams], QuantParams] | None = None

    # True if the node and its integer consumers run as one kernel, with no quantizer in between.
    output_is_fused: bool = False
    # True if the compiler demands a Q/DQ pair on the output, but fuses it away and never rounds.
    output_is_skipped: bool = False
    # For a residual Add: the Conv whose kernel also computes the Add.
    fused_into: ir.Node | None = None


class Runtime(NamedTuple):
    # How ONNX Runtime on this machine must run a model to get the target's results.
    arithmetic: Arithmetic
    # True if this machine runs the target's real kernels, so latency can be measured here.
    is_this_host: bool = False
    # The one of the target's `other_times` that describes this machine, if any does.
    times: TimeTable | None = None


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """A target's hooks, in the order in which they are called. The defaults write plain Q/DQ."""

    # The vendor's compiler or runtime. If it is installed, evaluation runs the model there too.
    toolchain: Toolchain | None = None
    # How ONNX Runtime on this machine imitates the target.
    simulation: Arithmetic = "simulated"
    # False if the runtime, not the plan, decides whether Relu, Reshape and the like are integer.
    plans_data_movement: ClassVar[bool] = True
    # The ending of the file to ship, and what is appended to its name for the files beside it.
    suffix: ClassVar[str] = ".onnx"
    companions: ClassVar[tuple[str, ...]] = ()
    # The Python package that runs that file, if ONNX Runtime does not.
    interpreter: ClassVar[str | None] = None

    @property
    def ships_package(self) -> bool:
        return self.suffix != Backend.suffix

    def check_installed(self) -> None:
        """Refuse to start if a package is missing without which the model cannot be written."""
        return

    def check_model(self, model: ir.Model, samples: Samples | None) -> None:
        """Refuse a normalized model that the target cannot run, before it is calibrated."""
        return

    def left_out(self, graph: ir.Graph, statistics: Statistics) -> dict[ir.Node, str]:
        """Name the last nodes that the file to ship leaves to the application, and the reasons."""
        return {}

    @abstractmethod
    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        """Extend the precisions in `decided`, of layers and forced float nodes, to every node."""

    def quantizers(self, graph: ir.Graph) -> dict[ir.Node, Quantizers]:
        """List the Q/DQ pairs that each node would need if it were chosen to run on integers."""
        return {
            node: Quantizers(
                inputs=roles.data_inputs(node),
                outputs=list(node.outputs),
                keeps_qparams=roles.moves_values(node) or roles.clamp_bounds(node) is not None,
            )
            for node in graph
        }

    def adjust_activations(self, graph: ir.Graph, qparams: dict[ir.Value, QuantParams]) -> None:
        """Adapt the fitted scales to the kernels, in place. Shared parameters are one object."""
        return

    def adjust_weights(self, weight: QuantParams, x: QuantParams, y: QuantParams) -> QuantParams:
        """Adapt the weight scales to the kernel of y = layer(x). Scales may grow, never shrink."""
        return weight

    def prepare(self, editor: edit.Editor, plan: Plan, activations: ActivationParams) -> None:
        """Rewrite integer nodes into the forms that have kernels, before Q/DQ pairs are written.

        A tensor that needs no quantizer afterwards must be deleted from `activations`.
        """
        return

    def legalize(self, editor: edit.Editor, plan: Plan) -> None:
        """Keep the runtime's optimizer from wrongly fusing the activations' new Q/DQ pairs.

        Edits that change the outputs belong here, since refinement never calls `finish`.
        """
        fusions.guard_dilated_pools(editor)
        fusions.guard_float8_clamps(editor)

    def legalize_weight(
        self, editor: edit.Editor, layer: Layer, weight: ir.Value, plan: Plan
    ) -> ir.Value:
        """Guard a dequantized weight against wrong fusions. Return the tensor for the layer."""
        return weight

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        """Make the last changes to a complete Q/DQ model."""
        return

    def runtime(self) -> Runtime:
        return Runtime(self.simulation)

    def package(self, model: ir.Model, samples: Samples | None, threads: int = 1) -> Package:
        """Translate a Q/DQ model or a normalized float model, if the target `ships_package`."""
        raise NotImplementedError

    def export(self, model: Path, folder: Path) -> None:
        """Write any extra files that the target needs, such as a conversion script, to `folder`."""
        return
