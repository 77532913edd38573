"""Kinds of operation that the CPU's layouts treat alike."""

from optax_ada import _jaxpr

ELEMENTWISE = frozenset(
    {"abs", "add", "add_any", "and", "clamp", "convert_element_type", "div", "eq", "exp", "ge"}
    | {"gt", "integer_pow", "is_finite", "le", "log", "lt", "max", "min", "mul", "ne", "neg", "not"}
    | {"or", "pow", "reduce_precision", "rsqrt", "select_n", "sign", "sqrt", "square", "sub"}
)

INLINED = frozenset({"jit"}) | _jaxpr.CUSTOM_CALLS
"""Calls that a layout steps into. Derivatives are already taken, so a custom rule is not needed."""
