"""A system's traced functions, and what they hold that a layout must know of."""

import dataclasses
import functools
from collections.abc import Iterator

import jax

from optax_ada import _constants, _jaxpr
from optax_ada._engine.layouts import rewrites


@dataclasses.dataclass(frozen=True, eq=False)
class Functions:
    init: _jaxpr.Function
    step: _jaxpr.Function
    observe: _jaxpr.Function
    ends_finite: _jaxpr.Function
    lead: _jaxpr.Function | None
    _consts: dict[jax.Device, list[list[jax.Array]]] = dataclasses.field(default_factory=dict)

    def __iter__(self) -> Iterator[_jaxpr.Function]:
        yield from (self.init, self.step, self.observe, self.ends_finite)
        if self.lead:
            yield self.lead

    def consts_on(self, device: jax.Device) -> list[list[jax.Array]]:
        """The data of each function. It is sent once, and stays for later calls."""
        if device not in self._consts:
            self._consts[device] = [
                [_constants.on_device(const, device) for const in each.consts] for each in self
            ]
        return self._consts[device]

    def rewritten(self, platform: str) -> "Functions":
        init, step, observe, ends_finite, *lead = (rewrites.apply(each, platform) for each in self)
        return Functions(init, step, observe, ends_finite, lead[0] if lead else None)

    @functools.cached_property
    def equations(self) -> list[_jaxpr.Equation]:
        return [equation for each in self for equation in _jaxpr.equations(each.body)]

    @functools.cached_property
    def are_plain(self) -> bool:
        """Whether they are arithmetic on arrays, which is all that the CPU's layouts know."""
        return all(_jaxpr.holds_only_arrays(each.body) for each in self)

    @functools.cached_property
    def are_predictable(self) -> bool:
        """Whether the trace shows how long they take, which it does not for loops and callbacks."""
        names = {equation.primitive.name for equation in self.equations}
        return not any(name == "while" or "callback" in name for name in names)

    @functools.cached_property
    def factorize_stacks(self) -> bool:
        """Whether even a single run gives LAPACK a stack of matrices: see `rewrites`."""
        return any(
            equation.primitive.name in rewrites.LAPACK
            and len(_jaxpr.shape_of(equation.invars[0])) > 2
            for equation in self.equations
        )
