"""Which of the user's functions gets each name of a point."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

Result = TypeVar("Result")

_BY_POSITION = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_HINTS = {
    "seed": " There is nothing to seed: give params as a function of a key, or give a batch_size.",
    "batch_size": " batch_size needs arrays as data, to draw batches from.",
}


class Taker(Generic[Result]):
    """A function, and the names that it takes after the `given` arguments that it always gets."""

    def __init__(self, role: str, function: Callable[..., Result], given: int):
        self.role, self.function = role, function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            parameters = []
        filled = [each for each in parameters if each.kind in _BY_POSITION][:given]
        named = [each for each in parameters if each.kind in _BY_NAME and each not in filled]
        self.names = [each.name for each in named]
        self.required = {each.name for each in named if each.default is each.empty}
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def share(self, point: Mapping[str, object]) -> dict[str, object]:
        """The values that it has a parameter for, or all of them if it has `**kwargs`."""
        return {name: point[name] for name in point if self.takes_any or name in self.names}

    def call(self, values: Mapping[str, object], *args: object) -> Result:
        """Calls the function with those of `values` that it has a parameter for."""
        return self.function(*args, **{name: values[name] for name in self.names if name in values})


def check_taken(names: Iterable[str], takers: Sequence[Taker]) -> None:
    """Refuses a name of the grid that none of these functions takes."""
    __tracebackhide__ = True
    known = [name for taker in takers for name in taker.names]
    for name in (name for name in names if name not in known):
        initials = [each for each in known if "".join(w[:1] for w in each.split("_")) == name]
        close = initials or difflib.get_close_matches(name, known, 1)
        hint = _HINTS.get(name, f" Did you mean {close[0]!r}?" if close else "")
        offers = "; ".join(f"{t.role} takes {', '.join(t.names) or 'none'}" for t in takers)
        raise TypeError(f"The grid has {name!r}, which no function takes.{hint} ({offers}.)")


def share_of(
    taker: Taker, point: Mapping[str, object], used: Collection[str], takers: Sequence[Taker]
) -> dict[str, object]:
    """The part of a point that one of a `training` system's `takers` gets.

    The first of them is the optimizer. Training itself has `used` some names.
    """
    optimizer, *others = takers

    def is_for_optimizer(name: str) -> bool:
        if name in optimizer.names:
            # A seed is for the weights and the batches, unless the optimizer requires it.
            return name in optimizer.required or not (name == "seed" and name in used)
        # An observer's default must not keep a name from training.
        claimed = (o.required if o.role.startswith("observe") else o.names for o in others)
        return optimizer.takes_any and name not in used and not any(name in c for c in claimed)

    def gets(name: str) -> bool:
        if taker is optimizer:
            return is_for_optimizer(name)
        is_kept_from_it = name in optimizer.names and is_for_optimizer(name)
        return name in taker.required or (name in taker.names and not is_kept_from_it)

    return {name: value for name, value in point.items() if gets(name)}
