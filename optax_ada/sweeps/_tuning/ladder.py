"""How the trials are divided into rounds, and who goes on at each rung of a round.

It depends on no hardware, so a search repeats, and resumes, on any machine.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

# The share of the trials that go around the best so far, the most rounds that they form, and the
# fewest trials in such a round. A folder from 0.2 was planned with the second set.
_DIVISION, _DIVISION_OF_0_2 = (0.7, 6, 6), (0.5, 4, 8)
# The share of the steps at which each rung ends, and the share of a round's trials that climb it.
_EXPLORING = (1 / 9, 1), (1 / 3, 1 / 4), (1, 1 / 8)
_AROUND_THE_BEST = (1 / 9, 1), (1 / 3, 1 / 2), (1, 1 / 4)
_LEAST_FINALISTS = 4
# This share of the finalists is chosen before any run, since a slow starter ranks low until late.
_WILD_SHARE = 1 / 2


class Rung(NamedTuple):
    """So many `trials` run on until they have had `steps` updates."""

    steps: int
    trials: int


class Round(NamedTuple):
    """So many `trials`, spread over the space if it `explores`, and else around the best so far."""

    trials: int
    explores: bool


def rounds(trials: int, earlier: Sequence[Round] = (), is_old: bool = False) -> list[Round]:
    """The `earlier` rounds, and more up to `trials` in all."""
    share, most, least = _DIVISION_OF_0_2 if is_old else _DIVISION
    added = trials - sum(each.trials for each in earlier)
    owed = int(share * trials) - sum(each.trials for each in earlier if not each.explores)
    around = min(added, max(owed, 0))
    later = min(most, around // least)
    each = around // later if later else 0
    new = [Round(added - later * each, True), *[Round(each, False)] * later]
    return [*earlier, *(each for each in new if each.trials)]


def rungs(trials: int, steps: int, every: int, is_exploring: bool) -> list[Rung]:
    """The rungs of a round. All but the last end at a multiple of `every`."""
    by_steps: dict[int, int] = {}
    for share_of_steps, share in _EXPLORING if is_exploring else _AROUND_THE_BEST:
        climbers = max(math.ceil(share * trials), min(trials, _LEAST_FINALISTS))
        evaluations = max(round(math.ceil(share_of_steps * steps) / every), 1)
        by_steps.setdefault(min(evaluations, steps // every) * every, climbers)
    by_steps.setdefault(steps, by_steps[max(by_steps)])
    return [Rung(*pair) for pair in by_steps.items()]


def work(ladder: Sequence[Rung]) -> np.ndarray:
    """The updates that each rung takes."""
    return np.diff([0, *(rung.steps for rung in ladder)]) * [rung.trials for rung in ladder]


def wild_cards(ladder: Sequence[Rung]) -> int:
    """How many of a round's first trials, its *wild cards*, run to the end whatever they score."""
    return int(_WILD_SHARE * ladder[-1].trials)


def survivors(
    costs: Sequence[float], is_wild: Sequence[bool], kinds: Sequence[Sequence[Hashable]], count: int
) -> list[int]:
    """The `count` trials that go on.

    They are the leader, the wild cards, the leader of each of the `kinds` (a choice of optimizer,
    say), and then the next best.
    """
    ranked = sorted(range(len(costs)), key=costs.__getitem__)
    leaders: dict[Hashable, int] = {}
    for trial in ranked:
        for kind in kinds[trial]:
            leaders.setdefault(kind, trial)
    wild = [trial for trial in ranked if is_wild[trial]]
    return sorted(list(dict.fromkeys([*ranked[:1], *wild, *leaders.values(), *ranked]))[:count])
