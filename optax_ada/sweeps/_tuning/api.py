"""`tune`: checks what the user asks for, and runs the search."""

import math
import numbers
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import jax
import numpy as np
import pandas as pd

from optax_ada import _engine
from optax_ada.sweeps import _bridge
from optax_ada.sweeps._counts import whole_number
from optax_ada.sweeps._progress import progress_bar
from optax_ada.sweeps._results import Folder
from optax_ada.sweeps._system import State, System
from optax_ada.sweeps._tuning import ladder, proposals
from optax_ada.sweeps._tuning.folder import SearchFolder
from optax_ada.sweeps._tuning.result import Tuning
from optax_ada.sweeps._tuning.runner import Runner
from optax_ada.sweeps._tuning.search import Options, Search
from optax_ada.sweeps._tuning.space import Space, Values, key_of
from optax_ada.sweeps._tuning.trials import COLUMNS

_MANY_COMPILES = 20
_MOST_EXAMPLES = 256
_MOST_OLD_TRIALS = 2048


def tune(
    system: System[State],
    space: Mapping[str, object],
    *,
    steps: int,
    trials: int = 256,
    metric: str | None = None,
    maximize: bool | None = None,
    keep: Literal["last", "best"] = "last",
    every: int | None = None,
    first: Sequence[Mapping[str, object]] = (),
    stop_early: bool = True,
    timeout: float | None = None,
    callback: Callable[[pd.DataFrame], object] | None = None,
    seeds: int = 1,
    seed: int = 0,
    resume_dir: Folder | None = None,
    trust_resume_dir: bool = False,
    progress: bool = True,
) -> Tuning[State]:
    """Finds the point of `space` with the best `metric`, and returns it with its trained state.

    The first trials cover the space evenly, and the rest go to rounds around the best so far.
    In each round most trials are stopped early. Some run to the end whatever their early scores,
    so that a slow starter can win.

    Args:
        system: As for `sweep`.
        space: Maps each name to a SciPy distribution, a list of choices, or a fixed value. Wrap
            numbers that change shapes in `static`.
        steps: The updates of a trial that runs to the end.
        trials: The most points to try. With a `resume_dir`, more than before adds to that search.
        metric: A scalar observable, by default `held_out`. The training loss is the default only
            if it is the only scalar, and no searched name reaches it.
        maximize: Whether a higher metric is better. Needed except for `loss`, `held_out` and
            names that end in `_loss`, which are minimized.
        keep: Scores a trial by its "last" evaluation, or by its "best", whose state is returned.
        every: The steps between evaluations. By default a ninth of `steps`, or with `keep="best"`
            a 27th.
        first: Points to run first, and to the end. A name that is left out gets its middle value.
        stop_early: False runs every trial to the end.
        timeout: Seconds after which the best trial so far is returned.
        callback: Is called with the table of the trials so far, after each rung.
        seeds: Averages each score over the `seed` values from 0 up to this count.
        seed: Seeds the search.
        resume_dir: As for `sweep`, and so is `trust_resume_dir`.
        progress: Shows a progress bar, and prints a summary. Without it, only what needs your
            attention is printed, such as a best point at the edge of the space.

    Raises:
        ValueError: If no trial has a score, as when all diverged.
        TimeoutError: If none had one by the `timeout`.

    Example:
        >>> import optax, scipy.stats
        >>> from optax_ada import sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> space = {"learning_rate": scipy.stats.loguniform(1e-3, 10)}
        >>> found = sweeps.tune(system, space, steps=3, progress=False)
        >>> round(found.best["learning_rate"], 1), bool(abs(found.state.params) < 1e-3)
        (0.5, True)
    """
    deadline = _deadline(timeout)
    _bridge.plain(system)  # Refuses what is no system.
    steps, trials = whole_number("steps", steps, 1), whole_number("trials", trials, 1)
    seeds, seed = whole_number("seeds", seeds, 1), whole_number("seed", seed, 0, 2**32 - 1)
    every = None if every is None else min(whole_number("every", every, 1), steps)
    if keep not in ("last", "best"):
        raise ValueError(f"keep must be 'last' or 'best'; got {keep!r}.")
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of the trials so far; got {callback!r}.")
    cube = Space(space)
    if taken := sorted({*COLUMNS, *["seed"] * (seeds > 1)} & set(cube.names)):
        raise ValueError(f"The space cannot have the name {taken[0]!r}, which tune uses itself.")
    given = map(cube.completed, [first] if isinstance(first, Mapping) else first or ())
    firsts = list({key_of(point): (place, point) for place, point in given}.values())
    _warn_of_many_compiles(system, cube, trials)

    folder = SearchFolder(resume_dir, trust_resume_dir, steps)
    examples = [point for _, point in firsts] + _examples(cube, trials, seed)
    runner = Runner(system, cube, examples, metric, maximize, steps, seeds, folder.is_old)
    may_be_accuracy = runner.metric == "held_out" and maximize is None
    options = Options(steps, trials, keep, every, firsts, bool(stop_early), seed, may_be_accuracy)
    # A folder from 0.2 does not say how many trials it was given, so each count is tried.
    counts = [trials, *range(1, min(trials, _MOST_OLD_TRIALS) if folder.lacks_a_plan else 0)]
    most = int(min(trials, cube.size(cube.sides)))
    with progress_bar(most, "trials", progress, resume_dir) as bar:
        for count in counts:
            try:
                asked = options._replace(trials_so_far=count)
                found = Search(cube, runner, folder, asked, deadline, callback).run(bar)
                break
            except _engine.AnotherSweepError as error:
                _, difference, *_ = error.args
                if count == counts[-1] or difference != "grid values":
                    raise folder.refusal(difference) from None
    found._print(repr(found).splitlines() if progress else found.advice())
    return found


def _deadline(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise ValueError(f"timeout must be a number of seconds above 0; got {timeout!r}.")
    if jax.process_count() > 1:
        raise ValueError("timeout would stop each process at another step. Limit trials instead.")
    return time.monotonic() + timeout


def _warn_of_many_compiles(system: System, space: Space, trials: int) -> None:
    static = space.static_names.union(system.training.static_names if system.training else ())
    names = [name for name in space.sides if name in static]
    if (compiles := min(space.size(names), trials)) >= _MANY_COMPILES:
        warnings.warn(
            f"This search may compile {compiles} programs, one for each combination of "
            f"{', '.join(names)} that it tries. Fewer choices of those would start sooner.",
            stacklevel=3,
        )


def _examples(space: Space, trials: int, seed: int) -> list[Values]:
    """The first round's points, and each side's ends, since later rounds may come close to them."""
    count = min(ladder.rounds(trials)[0].trials, _MOST_EXAMPLES)
    places = proposals.spread_out(space, count, np.random.RandomState(seed))
    ends = [np.where(side, end, places[0]) for side in np.eye(len(space.sides)) for end in (0, 1)]
    return space.points(np.vstack([places, *ends]))
