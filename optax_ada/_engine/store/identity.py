"""Tells one sweep from another, for resume folders and between processes."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import chex
import jax
import numpy as np

from optax_ada import _jaxpr
from optax_ada._engine.iteration import CHECKSUMMED
from optax_ada._engine.leaves import raw
from optax_ada._engine.request import Recorder, Request
from optax_ada._engine.results import Results
from optax_ada._engine.tracing import Traced

STREAMED = "streamed data"

# JAX's own rules use these, and differently in each version.
_COMMON_NUMBERS = {0, 0.5, 1, 2, np.inf}


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a sweep is. Each part is computed only if someone asks for it.

    `known` holds the text of each function and the digest of each constant, by their `id`.
    """

    asked: Request
    recorder: Recorder
    traces: Sequence[Traced]
    results: Results
    known: dict[int, tuple[str, object]]

    @functools.cached_property
    def request(self) -> dict[str, object]:
        """What the caller asked for. It is the same under all versions."""
        schedule, leading = self.asked.schedule, 1 if self.recorder.summarizes else 2
        unusual = {
            "lead-in": schedule.lead_in,
            "first step": schedule.start,
            "kept step": self.asked.keep_at,
            STREAMED: any(traced.feed for traced in self.traces),
            "settings": [leaf.item() for leaf in jax.tree.leaves(self.asked.settings)],
        }
        return {
            "steps": schedule.steps,
            "transient": schedule.transient,
            "every": schedule.every,
            "warm_start": int(schedule.chain > 0),
            **self.asked.points.describe(),
            "observables": {
                name: f"{array.dtype}{array.shape[leading:]}"
                for name, array in self.results.records.items()
            },
            **{name: value for name, value in unusual.items() if value},
        }

    @functools.cached_property
    def program(self) -> str:
        """A digest of the code and of all its data. Other versions give another."""
        texts = (
            np.frombuffer(self._once(_text, each).encode(), np.uint8) for each in self._functions
        )
        return digest([*texts, np.array(self._data_in_order, str)])

    @property
    def data(self) -> str:
        """A digest of the data alone, which other versions may hold in another order."""
        return digest([np.array(sorted(set(self._data_in_order)), str)])

    @property
    def numbers(self) -> list[str]:
        """The constants written in the code, such as a threshold that is seldom reached."""
        written = (n for each in self._functions for n in _jaxpr.written_numbers(each.body))
        sizes = {float(abs(n.item())) for n in written if n.dtype.kind not in "bO"}
        return sorted({f"{size:.6g}" for size in sizes - _COMMON_NUMBERS if size == size})

    @property
    def calls_python(self) -> bool:
        """Whether results depend on a callback, whose code no trace can see."""
        return any(
            _jaxpr.calls_back(equation) and CHECKSUMMED not in _jaxpr.scopes_of(equation)
            for traced in self.traces
            for equation in traced.written.equations
        )

    @property
    def _functions(self) -> list[_jaxpr.Function]:
        return [function for traced in self.traces for function in traced.written]

    @functools.cached_property
    def _data_in_order(self) -> list[str]:
        # Those of inner functions too: some versions of JAX leave big ones out of the text.
        consts = [const for each in self._functions for const in _jaxpr.all_consts(each.body)]
        return [self._once(_digest_of_constant, const) for const in consts]

    def _once(self, describe: Callable[[Any], str], part: object) -> str:
        if id(part) not in self.known:
            # The part is held too, so that no other object can take its id.
            self.known[id(part)] = describe(part), part
        return self.known[id(part)][0]


def _digest_of_constant(const: chex.Array) -> str:
    return digest([const if isinstance(const, np.ndarray) else raw(const)])


def digest(arrays: Iterable[chex.Array]) -> str:
    total = hashlib.sha256()
    for array in map(np.asarray, arrays):
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def _text(function: _jaxpr.Function) -> str:
    """The function as XLA would get it, without what differs from one process to the next."""
    consts, args = (
        [jax.ShapeDtypeStruct(_jaxpr.shape_of(var), _jaxpr.dtype_of(var)) for var in variables]
        for variables in (function.body.constvars, function.body.invars)
    )
    call = jax.jit(lambda consts, args: function(consts, *args), keep_unused=True)
    text = call.lower(consts, args).as_text()
    # Functions' names do not change what they compute.
    names: dict[str, str] = {}
    return re.sub(
        r"(?<=call )@\S+(?=\()|(?<=private )@\S+(?=\()",
        lambda match: names.setdefault(match[0], f"@{len(names)}"),
        text,
    )
