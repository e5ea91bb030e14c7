"""What differs between the supported releases of Flax."""

from typing import Any

from flax import nnx

# Before 0.11, `nnx.state` and `nnx.split` gave stand-ins, which name their variable's type.
_HAS_STAND_INS = not hasattr(nnx, "ModelAndOptimizer")
_VARIABLES: tuple[type, ...] = (
    (nnx.Variable, nnx.VariableState) if _HAS_STAND_INS else (nnx.Variable,)
)
_HAS_ACCESSORS = hasattr(nnx.Variable, "get_value")

OptState: type = nnx.optimizer.OptState
"""The type of the variables in `nnx.Optimizer.opt_state`."""


def is_variable(node: Any) -> bool:
    """Whether `node` is a variable, in a module or in what `nnx.state` returns."""
    return isinstance(node, _VARIABLES)


def variable_type(node: Any) -> type:
    """A variable's class, such as `nnx.Param`, in a module or in what `nnx.state` returns."""
    stands_in = is_variable(node) and not isinstance(node, nnx.Variable)
    kind: type = node.type if stands_in else type(node)
    return kind


def get_value(variable: Any) -> Any:
    """What a variable holds. Unlike `variable[...]`, this never runs an operation."""
    return variable.get_value() if _HAS_ACCESSORS else variable.value


def set_value(variable: Any, value: Any) -> None:
    """Replace what a variable holds, with no cast or copy, unlike `variable[...] = value`."""
    if _HAS_ACCESSORS:
        variable.set_value(value)
    else:
        variable.value = value
