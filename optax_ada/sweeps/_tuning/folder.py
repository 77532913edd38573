"""A search's resume folder: `search.json`, and a sweep's folder for each rung.

A search resumes by taking all its decisions again, from the results that those folders hold.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from optax_ada import _engine
from optax_ada.sweeps import _results
from optax_ada.sweeps._tuning.ladder import Round

_FORMAT_VERSION = 1
_FILE = "search.json"
# What each difference in a rung's folder means to the caller of `tune`. Only a folder from 0.2,
# which has no file of its own, gets as far as that with other arguments.
_ARGUMENTS = {"axes": "space or seeds", "observables": "metric or system"}
_ARGUMENTS |= {"grid values": "seed, space, seeds, maximize or fewer trials"}
_OLD_OPTIONS: dict[str, object] = {"keep": "last", "every": None, "first": [], "stop_early": True}


@dataclasses.dataclass
class RoundsPlan:
    """How the trials are divided. A timeout may split the rounds, so the plan is stored.

    Attributes:
        part: The most trials whose states are held at once. A larger round goes in parts.
        pilots: So many trials of the first round run to the end before the others start.
        old_rounds: So many rounds were planned by 0.2, which let points repeat.
    """

    rounds: list[Round]
    part: int
    pilots: int = 0
    old_rounds: int = 0


class SearchFolder:
    """Without a `path`, it holds nothing and saves nothing."""

    def __init__(self, path: _results.Folder | None, trusted: bool, steps: int):
        self._path, self._trusted = None if path is None else Path(path).expanduser(), trusted
        self.is_old = bool(self._path and any(self._path.glob("round-0-heat-*")))
        self.lacks_a_plan = bool(self._path and self.is_old and not (self._path / _FILE).exists())
        self._series = _engine.Series(0 if self.is_old else steps, set(), {})
        self._asked: Mapping[str, object] = {}

    def opened(self, asked: Mapping[str, object], trials: int) -> RoundsPlan | None:
        """The stored plan, if there is one. A search that was `asked` for otherwise is refused."""
        self._asked, plan = asked, None
        stored = _OLD_OPTIONS if self.is_old else {}
        if self._path and (self._path / _FILE).exists():
            stored, plan = _read(self._path / _FILE)
        differing = [name for name, value in stored.items() if asked[name] != value]
        if plan and not differing and (planned := sum(r.trials for r in plan.rounds)) > trials:
            differing.append(f"trials (it has {planned}, and can only get more)")
        if differing:
            raise self.refusal(*differing)
        return plan

    def part_name(self, number: int, part: int) -> str:
        return f"round-{number}-{'heat' if self.is_old else 'part'}-{part}"

    def holds(self, number: int) -> bool:
        """Whether this round was begun."""
        return bool(self._path and any(self._path.glob(f"round-{number}-*")))

    def store(self, name: str, plan: RoundsPlan) -> _engine.Store | None:
        # The plan is written only once the stored rungs have proved to be this search's.
        if self._path and not (self._path / name).exists():
            self._path.mkdir(parents=True, exist_ok=True)
            content = {"format_version": _FORMAT_VERSION, "asked": self._asked, **vars(plan)}
            with _engine.replacing(self._path / _FILE) as stream:
                stream.write(json.dumps(content).encode())
        return _results.store(self._path and self._path / name, self._trusted, "tune", self._series)

    def refusal(self, *differences: str) -> ValueError:
        named = ", ".join(_ARGUMENTS.get(each, each) for each in differences)
        return ValueError(
            f"{self._path} holds another search, which differs in: {named}. "
            "Use another resume_dir, or delete this one."
        )


def _read(file: Path) -> tuple[dict[str, object], RoundsPlan]:
    try:
        stored = json.loads(file.read_bytes())
        if stored["format_version"] <= _FORMAT_VERSION:
            rounds = [Round(*each) for each in stored["rounds"]]
            counts = (int(stored[name]) for name in ("part", "pilots", "old_rounds"))
            return dict(stored["asked"]), RoundsPlan(rounds, *counts)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{file} is damaged ({error!r}). Restore it, or use another resume_dir."
        ) from error
    raise ValueError(f"{file} was written by a later optax-ada: upgrade to open it.")
