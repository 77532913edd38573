"""Which of the user's functions gets each name of a point."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, TypeVar

Result = TypeVar("Result")

_BY_POSITION = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_NOT_FOR_OPTIMIZERS = {
    "seed": " There is nothing to seed: give params as a function of a key, or give a batch_size.",
    "batch_size": " batch_size needs data to draw batches from.",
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


class Router:
    """A name goes to the optimizer if it has that parameter, and else to all others that do.

    A function that requires a name always gets it. The optimizer's `**kwargs` are offered the rest.
    """

    def __init__(self, optimizer: Taker, others: Sequence[Taker]):
        self._optimizer, self._others = optimizer, others

    def call(
        self,
        taker: Taker[Result],
        point: Mapping[str, object],
        used: Collection[str],
        *args: object,
    ) -> Result:
        """Calls a function with its share of `point`. Training itself has `used` some names."""
        share = {name: point[name] for name in point if taker in self._takers(name, name in used)}
        while True:
            try:
                return taker.function(*args, **share)
            except TypeError as error:
                # Only the call shows whether `**kwargs` lead to a function that takes a name.
                refused = [name for name in share if f"keyword argument {name!r}" in str(error)]
                if (
                    not refused
                    or self._takers(refused[0], False) == [taker]
                    or refused[0] in taker.names
                ):
                    raise
                del share[refused[0]]

    def _takers(self, name: str, is_used: bool) -> list[Taker]:
        optimizer, everyone = self._optimizer, [self._optimizer, *self._others]
        requiring = [each for each in everyone if name in each.required]
        # A seed is for the weights and the batches, unless the optimizer cannot do without it.
        if name in optimizer.names and not (is_used and name == "seed"):
            return list(dict.fromkeys([optimizer, *requiring]))
        takers = [*requiring, *(each for each in self._others if name in each.names)]
        if optimizer.takes_any and not (requiring or is_used):
            return [optimizer, *takers]
        if takers or is_used:
            return takers
        offers = "; ".join(
            f"{each.role} takes {', '.join(each.names) or 'none'}" for each in everyone
        )
        raise TypeError(
            f"The grid's name is an unexpected keyword argument {name!r} for every function: "
            f"{offers}.{_NOT_FOR_OPTIMIZERS.get(name, '')}"
        )
