"""Checks the counts that users give."""

import numbers

# Steps are counted in int32, and two counts are added.
_MOST_STEPS = 2**30


def whole_number(name: str, value: object, least: int, most: int = _MOST_STEPS) -> int:
    number = value.item() if hasattr(value, "item") and getattr(value, "shape", 0) == () else value
    if not (isinstance(number, numbers.Real) and least <= float(number) <= most) or number % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most}; got {value!r}.")
    return int(float(number))


def checked_span(steps: object, transient: object) -> tuple[int, int]:
    total, skipped = whole_number("steps", steps, 1), whole_number("transient", transient, 0)
    if skipped >= total:
        raise ValueError(
            f"transient ({skipped}) must be less than steps ({total}), which includes it."
        )
    return total, skipped
