"""How the report writes numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rankpool.studies.statistics import MOST_SEEDS, Comparison, mean_and_sd

MINUS = "\N{MINUS SIGN}"


@dataclass(frozen=True)
class Unit:
    """`mark` follows a heading, and `steps` a difference."""

    scale: float
    digits: int
    mark: str = ""
    steps: str = ""

    def text(self, value: float, sign: str = "") -> str:
        if math.isnan(value):
            return ""
        return f"{value * self.scale:{sign if value else ''}.{self.digits}f}".replace("-", MINUS)

    def spread(self, values: Sequence[float]) -> str:
        """Mean ± standard deviation."""
        return " ± ".join(filter(None, map(self.text, mean_and_sd(values))))

    def interval(self, test: Comparison) -> str:
        if math.isnan(test.low):
            return ""
        return f"[{self.text(test.low, '+')}, {self.text(test.high, '+')}]"

    def difference(self, test: Comparison | None) -> str:
        return f"{self.text(test.diff, '+')} {self.interval(test)}".strip() if test else ""


PERCENT = Unit(100, 2, " (%)", " points")
LOSS, POSITION, SECONDS = Unit(1, 4), Unit(1, 2), Unit(1, 2)


def unit_of(measure: str) -> Unit:
    return LOSS if measure == "loss" else PERCENT


def words(measure: str) -> str:
    return measure.replace("_", " ")


def heading(measure: str) -> str:
    return words(measure) + unit_of(measure).mark


def p_text(p: float) -> str:
    return "" if math.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"


def seeds_needed_text(count: float) -> str:
    return "" if math.isnan(count) else f"> {MOST_SEEDS}" if math.isinf(count) else f"{count:.0f}"
