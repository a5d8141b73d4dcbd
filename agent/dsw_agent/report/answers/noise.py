"""Tells a change from noise, given one value for each block before and after."""

import numpy as np

from dsw_agent.report.summary.arrays import Floats

MIN_CHANGE_PERCENT = 5
MIN_BLOCKS = 3
FEW_BLOCKS = 5  # fewer show too little of the noise, so the change must be twice as large
PLAIN_CHANGE_PERCENT = 20  # with few blocks, enough if no old block is like a new one
_CHANCE = 0.001  # a report makes dozens of tests
_CHANCE_FOR_FEW = 0.01  # for ranks of so few blocks that they can never reach that


def change_percent(before: float, after: float) -> float | None:
    return round(100 * (after / before - 1), 1) if before else None


def is_significant(before: float, after: float, old: Floats, new: Floats) -> bool:
    """Whether `after` is 5% from `before`, and the blocks `new` and `old` bear that out."""
    blocks = min(len(old), len(new))
    least_percent = MIN_CHANGE_PERCENT * (2 if blocks < FEW_BLOCKS else 1)
    if blocks < MIN_BLOCKS or before == after or abs(after - before) < least_percent / 100 * before:
        return False
    if after < before:
        old, new = -old, -new
    apart = new.min() > old.max()
    if blocks < FEW_BLOCKS and apart and abs(after - before) >= PLAIN_CHANGE_PERCENT / 100 * before:
        return True
    # Means see a cost that comes in few blocks, and ranks see past a few outliers. Blocks of one
    # run are not independent, so in both tests a change must also exceed their own spread.
    return _mean_is_greater(old, new) or _most_are_greater(old, new)


def _mean_is_greater(old: Floats, new: Floats) -> bool:
    """Welch's test."""
    spreads = old.std(ddof=1), new.std(ddof=1)
    if new.mean() - old.mean() <= max(spreads):
        return False
    from scipy import stats  # slow to load, and most reports never get this far

    figures = (old.mean(), spreads[0], len(old), new.mean(), spreads[1], len(new))
    return not any(spreads) or bool(
        stats.ttest_ind_from_stats(*figures, equal_var=False).pvalue < _CHANCE
    )


def _most_are_greater(old: Floats, new: Floats) -> bool:
    """The Mann-Whitney test."""
    (old_low, old_median, old_high), (new_low, new_median, new_high) = (
        np.percentile(values, [25, 50, 75]) for values in (old, new)
    )
    least = max(old_high - old_low, new_high - new_low, MIN_CHANGE_PERCENT / 100 * abs(old_median))
    if new_median - old_median <= least:
        return False
    from scipy import stats

    def chance(one: Floats, other: Floats) -> float:
        return float(stats.mannwhitneyu(one, other, False, method="asymptotic").pvalue)

    best = chance(np.linspace(0, 1, len(old)), np.linspace(2, 3, len(new)))
    return chance(old, new) < (_CHANCE if best < _CHANCE else _CHANCE_FOR_FEW)
