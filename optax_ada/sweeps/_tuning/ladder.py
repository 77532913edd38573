"""How the trials are divided into rounds, and who goes on at each rung of a round.

It depends on no hardware, so a search repeats, and resumes, on any machine.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_LATER_ROUNDS = 4
_LEAST_IN_A_ROUND = 8
# The share of the steps at which each rung ends, and the share of a round's trials that climb it.
_FIRST_ROUND = (1 / 9, 1), (1 / 3, 1 / 4), (1, 1 / 8)
_LATER_ROUND = (1 / 9, 1), (1 / 3, 1 / 2), (1, 1 / 4)
_LEAST_FINALISTS = 4
# This share of the finalists is chosen blind, since a slow starter looks bad at every rung.
_WILD_SHARE = 1 / 2


class Rung(NamedTuple):
    """So many `trials` run on until they have had `steps` updates."""

    steps: int
    trials: int


def rounds(trials: int) -> list[int]:
    """Half of the trials explore the whole space. The rest go to rounds around the best so far."""
    later = min(_LATER_ROUNDS, trials // 2 // _LEAST_IN_A_ROUND)
    each = trials // 2 // later if later else 0
    return [trials - later * each, *[each] * later]


def rungs(trials: int, steps: int, is_first_round: bool) -> list[Rung]:
    by_steps: dict[int, int] = {}
    for share_of_steps, share in _FIRST_ROUND if is_first_round else _LATER_ROUND:
        climbers = max(math.ceil(share * trials), min(trials, _LEAST_FINALISTS))
        by_steps.setdefault(math.ceil(share_of_steps * steps), climbers)
    return [Rung(*pair) for pair in by_steps.items()]


def wild_cards(ladder: Sequence[Rung]) -> int:
    """How many of a round's first trials run to the end, whatever their early scores."""
    return int(_WILD_SHARE * ladder[-1].trials)


def survivors(
    costs: np.ndarray, is_wild: np.ndarray, kinds: Sequence[Sequence[Hashable]], count: int
) -> list[int]:
    """The `count` trials that go on. A cost is NaN for a trial that diverged.

    They are the leader, the wild cards, the leader of each of the `kinds` (a choice of optimizer,
    say), and then the next best.
    """
    ranked = [int(i) for i in np.argsort(costs, kind="stable") if not np.isnan(costs[i])]
    leaders: dict[Hashable, int] = {}
    for trial in ranked:
        for kind in kinds[trial]:
            leaders.setdefault(kind, trial)
    wild = [trial for trial in ranked if is_wild[trial]]
    return sorted(list(dict.fromkeys([*ranked[:1], *wild, *leaders.values(), *ranked]))[:count])
