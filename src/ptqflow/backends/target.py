"""What the quantizer asks of a target. The answers are in ptqflow.backends.targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.backends.conflicts import conflicts
from ptqflow.backends.masks import with_masks
from ptqflow.backends.obstacles import tensor_obstacle, value_obstacle
from ptqflow.calibration.result import Statistics
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.options import FloatType, Format, Mode, QuantizeOptions
from ptqflow.core.plan import Assignment, Plan, Precision
from ptqflow.core.quant_params import ActivationType, QuantParams, Scheme, WeightType
from ptqflow.core.time_table import TimeTable
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.patterns.match import Match
from ptqflow.runtime.session import Arithmetic
from ptqflow.runtime.toolchain import Toolchain
from ptqflow.transforms.opset import MAX_OPSET
from ptqflow.utils.errors import InputError

# Why an operator's integer kernel cannot take a node. None if it can.
OperatorRule = Callable[[ir.Node], str | None]
# How many elements a tensor has.
Size = Callable[[ir.Value], float]

# Two products with a uint8 are summed in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 65 does not.
REDUCED_RANGE = 64
FULL_RANGE = 127


def always(node: ir.Node) -> None:
    """The rule of an operator whose kernel takes every node."""


class PatternRule(Enum):
    # Each node by its operator's rule.
    BY_OPERATOR = auto()
    # The same, and the grids around an integer x * gate(x) are chosen together.
    ALIGNED = auto()
    # By operator if every node has an integer kernel, and otherwise all in float.
    ALL_OR_NONE = auto()
    # One kernel computes it, so its nodes share a precision and nothing is rounded between them.
    FUSED = auto()
    FLOAT = auto()


class Alternative(NamedTuple):
    """Another target that the report suggests for an INT8 model."""

    target: str
    why: str


class Thrift(NamedTuple):
    """The shares of a model's time that the default spends on fidelity."""

    for_a_db: float = 0.025
    at_most: float = 0.03
    # Up to this predicted SQNR, it also lets a third of the multiply-adds leave 8 bits.
    aim_db: float | None = None
    # Whether a tiny model is fine in any mix of types. Chips want 8 bits whatever the size.
    mixes_freely: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Target(ABC):
    name: str
    times: TimeTable
    # The weighted operators that have integer kernels.
    layers: frozenset[str]
    # The others that do. Clamps and the operators that move values need no entry.
    operators: Mapping[str, OperatorRule]
    # By the names in graph.patterns. One that has no entry goes by operator.
    patterns: Mapping[str, PatternRule] = field(default_factory=dict)
    # In each tuple of choices, the first is the target's own.
    activation_dtypes: tuple[ActivationType, ...] = ("int8",)
    weight_dtypes: tuple[WeightType, ...] = ("int8",)
    float_dtypes: tuple[FloatType, ...] = ("float32", "float16", "bfloat16")
    # Of the layers that the solver takes out of the integers, unless float_dtype is narrow too.
    sensitive_dtype: FloatType = "float32"
    modes: tuple[Mode, ...] = ("auto", "static", "float")
    formats: tuple[Format, ...] = ("qdq",)
    always_symmetric: bool = False
    symmetric_weights: bool = False
    per_channel: bool = True
    power_of_two: bool = False
    integer_bias: bool = True
    # Whether its uint8 x int8 kernels saturate, unless the weights give up a bit.
    reduced_range: bool = False
    # Whether the constants of integer nodes are rounded like activations.
    rounds_constants: bool = False
    alternative: Alternative | None = None
    # Whether a rescale may add nodes that have no integer kernel.
    runs_float_nodes: bool = True
    # Whether integer weights can be turned into floats once, as a model is loaded.
    unpacks_weights: bool = False
    # Whether it reads tables and other large constants from codes.
    stores_constants: bool = False
    # Whether it has MatMulNBits.
    has_block_kernel: bool = False
    # If set, the solver gives a sensitive layer activations of this type, and never floats.
    wide_dtype: ActivationType | None = None
    # Whether masked attention scores are rounded too.
    rounds_masks: bool = False
    thrift: Thrift = field(default_factory=Thrift)
    # Where the operators that it writes begin, and the last that its toolchain reads.
    min_opset: int = 0
    max_opset: int = MAX_OPSET
    # The operators that its runtime has no kernel for, in any type.
    lacks: frozenset[str] = frozenset()
    toolchain: Toolchain | None = None
    # Whether the toolchain can write a context binary.
    compiles_context: bool = False
    # By the names that they get in an export.
    export_scripts: Mapping[str, Path] = field(default_factory=dict)

    # What may be integer.

    def integer_operators(self) -> set[str]:
        return {*self.layers, *self.operators, *roles.MOVING, "Relu", "Clip"}

    def layer_precisions(self, layer: Layer, options: QuantizeOptions) -> list[Precision]:
        """Those that can run, whatever the mode asks for. `place_half` narrows the float ones."""
        if not self._has_kernel(layer):
            return ["weights", "float"]
        if self.wide_dtype:
            return self.static_precisions(options)
        # ConvInteger is slow, so it is left to the format that is made of such operators.
        measurable = not layer.is_conv or options.format == "qoperator"
        legal: dict[Precision, bool] = {
            "integer": True,
            "dynamic": "dynamic" in self.modes and measurable and not options.has_wide_activations,
            "weights": "weights" in self.modes,
            "float": True,
        }
        return [precision for precision, is_legal in legal.items() if is_legal]

    def static_precisions(self, options: QuantizeOptions) -> list[Precision]:
        """An 8-bit type that the user gives holds."""
        may_widen = options.activation_dtype == "auto" or options.has_wide_activations
        return ["integer", "integer16"] if self.wide_dtype and may_widen else ["integer"]

    def _has_kernel(self, layer: Layer) -> bool:
        kind = layer.node.op_type
        transposes = kind == "ConvTranspose" and edit.attribute(layer.node, "group", 1) == 1
        has_form = layer.is_plain or transposes
        return kind in self.layers and has_form and layer.input.const_value is None

    def obstacle(self, node: ir.Node, statistics: Statistics | None) -> str | None:
        """Why a node that is no layer cannot be integer, whatever surrounds it."""
        kind = edit.kind(node)
        constants = [v for v in node.inputs[:2] if v is not None and v.const_value is not None]
        if kind in WEIGHTED and (constants or kind not in self.operators):
            return "its weights are no float32 matrix" if constants else "has no constant weights"
        if any(edit.subgraphs(node)):
            return "its bodies are planned on their own"
        if not (kind in self.operators or roles.moves_values(node) or roles.clamp_bounds(node)):
            return f"no integer kernel for this {kind}"
        return value_obstacle(node, statistics) or self.operators.get(kind, always)(node)

    def keeps_float(self, match: Match, statistics: Statistics | None) -> bool:
        """Whether no node of a pattern may be integer."""
        if (rule := self.pattern_rule(match)) is PatternRule.ALL_OR_NONE:
            return any(self.obstacle(node, statistics) for node in match.nodes)
        if rule is PatternRule.FUSED:
            return any(tensor_obstacle(v, statistics) for v in (match.input, match.output))
        return rule is PatternRule.FLOAT

    def pattern_rule(self, match: Match) -> PatternRule:
        return self.patterns.get(match.name, PatternRule.BY_OPERATOR)

    def fused_patterns(self, graph: ir.Graph) -> list[Match]:
        if PatternRule.FUSED not in self.patterns.values():
            return []
        return [m for m in find_patterns(graph) if self.pattern_rule(m) is PatternRule.FUSED]

    def as_rounded(self, graph: ir.Graph, statistics: Statistics) -> Statistics:
        """The statistics that its grids are fitted to."""
        return with_masks(graph, statistics, self.rounds_masks)

    @abstractmethod
    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        """A decision for every node. `decided` has the layers, and the nodes that stay float."""

    # Which tensors are rounded.

    @abstractmethod
    def gives_codes(self, node: ir.Node) -> bool:
        """Whether an integer node's results are codes, and not floats."""

    def coded_inputs(self, node: ir.Node) -> list[ir.Value]:
        """The activations that an integer node reads as codes."""
        return roles.data_inputs(node)

    def coded_values(self, node: ir.Node) -> list[ir.Value]:
        return [*self.coded_inputs(node), *(node.outputs if self.gives_codes(node) else ())]

    def narrow_inputs(self, node: ir.Node) -> tuple[int, ...]:
        """The inputs that an integer16 node still reads in 8 bits."""
        return ()

    def fuses(self, value: ir.Value) -> bool:
        """Whether a tensor between integer nodes lies inside one kernel, and so has no grid."""
        return False

    def fusing_layer(self, node: ir.Node) -> Layer | None:
        """The layer whose integer kernel also does this node's work, beyond a bias or a clamp."""
        return None

    def keeps_qparams(self, node: ir.Node) -> bool:
        """Whether an integer node's result is on the grid of its input."""
        return roles.moves_values(node) or roles.clamp_bounds(node) is not None

    def skipped_values(self, graph: ir.Graph) -> set[ir.Value]:
        """Those whose grids the compiler demands, and between integer nodes does not round on."""
        return set()

    def required_scheme(self, node: ir.Node, value: ir.Value) -> Scheme | None:
        """Of a tensor that a node reads or writes, if its fast kernel leaves no choice."""
        return None

    def fixed_qparams(self, node: ir.Node, scheme: Scheme) -> QuantParams | None:
        """The grid of an integer node's result, if its kernel leaves no choice."""
        return None

    def adjust_weight_qparams(
        self, qparams: QuantParams, input_qparams: QuantParams, output_qparams: QuantParams
    ) -> QuantParams:
        """A grid at least as coarse, that suits the kernel between those two."""
        return qparams

    # Its dialect of Q/DQ, in the order of the calls. Refinement runs a model as it is written,
    # layer by layer, so whatever changes the runtime's arithmetic comes before `finish`.

    def adapt_patterns(self, editor: edit.Editor, plan: Plan) -> None:
        """Respell fused patterns. The node that gives a pattern's result must keep its name."""
        return

    def adapt_node(
        self,
        editor: edit.Editor,
        node: ir.Node,
        tensor_qparams: dict[ir.Value, QuantParams],
        plan: Plan,
    ) -> None:
        """Respell an integer node. `grids` has the activations that are about to be rounded."""
        return

    def adapt_result(self, editor: edit.Editor, node: ir.Node, qparams: QuantParams) -> QuantParams:
        """The grid that makes the codes of an integer node's result, which are read on `grid`."""
        return qparams

    def finish_activations(self, editor: edit.Editor, plan: Plan) -> None:
        return

    def finish_weight(
        self, editor: edit.Editor, layer: Layer, weight: ir.Value, plan: Plan
    ) -> ir.Value:
        """What a layer reads in place of its dequantized `weight`."""
        return weight

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        """The last pass over a model in the Q/DQ format."""
        return

    def adapt_to_opset(self, model: ir.Model, plan: Plan) -> None:
        """For a finished subgraph, once it has been raised to its parent's opset."""
        return

    # How its models are run.

    @abstractmethod
    def arithmetic(self) -> Arithmetic:
        """How this host must run a model, to get the results that the target would."""

    def is_this_host(self) -> bool:
        """Whether a latency that is measured here is the target's."""
        return False

    # The settings that it takes.

    def activation_scheme(self, options: QuantizeOptions) -> Scheme:
        wanted = options.activation_dtype
        dtype = self.activation_dtypes[0] if wanted == "auto" else wanted
        symmetric = self.always_symmetric or options.activation_symmetric
        return Scheme(dtype, symmetric, power_of_two=options.power_of_two)

    def float_dtype(self, options: QuantizeOptions) -> FloatType:
        is_open = options.float_dtype == "float32" and options.mode in ("auto", "static")
        return self.sensitive_dtype if is_open else options.float_dtype

    def scheme_of(self, precision: Precision, options: QuantizeOptions) -> Scheme:
        scheme = self.activation_scheme(options)
        if self.wide_dtype is None:
            return scheme
        is_wide = precision == "integer16"
        return replace(scheme, dtype=self.wide_dtype if is_wide else self.activation_dtypes[0])

    def weight_scheme(self, options: QuantizeOptions, can_saturate: bool) -> Scheme:
        """Depthwise kernels, those for uint8 weights, and float ones cannot saturate."""
        if options.has_narrow_weights or options.weight_dtype == "float8":
            return Scheme(options.weight_dtype, options.weight_symmetric)
        at_risk = self.reduced_range and can_saturate and DTYPES[options.weight_dtype].signed
        largest = REDUCED_RANGE if at_risk else FULL_RANGE
        return Scheme(options.weight_dtype, options.weight_symmetric, largest, options.power_of_two)

    @property
    def weight_symmetries(self) -> tuple[bool, ...]:
        return (True,) if self.always_symmetric or self.symmetric_weights else (True, False)

    def check_folding(self) -> None:
        if self.toolchain and not self.runs_float_nodes:
            raise InputError(
                f"fold_preprocessing adds float nodes, which target {self.name} cannot take.\n"
                "Unset it, and scale the pixels on the host."
            )

    def check(self, options: QuantizeOptions) -> None:
        """Refuse settings that contradict the target or each other."""
        if options.mode == "float" and options.float_dtype == "float32":
            raise InputError(
                "quantize.mode is float and float_dtype is float32, which changes nothing.\n"
                "Set float_dtype to float16 or bfloat16."
            )
        if options.budget_mb and not ("int4" in self.weight_dtypes and options.mode == "weights"):
            raise InputError(
                "quantize.budget_mb mixes 4- and 8-bit weights, which only mode weights on a CPU "
                "target takes.\nSet quantize.mode to auto or weights, and target to x86 or arm64."
            )
        dtypes = {self.activation_scheme(options.changed_by([e])).dtype for e in options.operators}
        if options.format == "qoperator" and dtypes - {self.activation_scheme(options).dtype}:
            raise InputError(
                "QLinear operators take one activation_dtype for the whole model.\n"
                "Take it out of quantize.operators, or set quantize.format to qdq."
            )
        for entries in ([], *([entry] for entry in options.operators)):
            self.check_node(options.changed_by(entries))

    def check_node(self, options: QuantizeOptions) -> None:
        for conflict in conflicts(self, options):
            raise InputError(conflict)
