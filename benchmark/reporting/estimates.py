"""The statistics of Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021), as in their rliable.

Here all resamples are computed at once. Shapes: R resamples, N seeds, G tasks, T thresholds.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from reporting.runs import Curve, evenly_spaced

CONFIDENCE = 0.95
TAILS = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
MAX_CURVE_STEPS = 200  # more than a figure can show


class Estimate(NamedTuple):
    """A value and its interval, whose ends are NaN where one seed gives none."""

    value: float
    low: float = np.nan
    high: float = np.nan


class Band(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def new_generator() -> np.random.Generator:
    """Each estimate draws the same numbers, so that it does not depend on what else is in the report."""
    return np.random.default_rng(0)


def percentile_interval(value: float, resampled: np.ndarray, seeds: int) -> Estimate:
    if seeds < 2:
        return Estimate(value=value)
    low, high = np.quantile(resampled, TAILS)
    return Estimate(value=value, low=low, high=high)


def mean_with_interval(returns: np.ndarray) -> Estimate:
    """Student's t interval. With three seeds, a bootstrap could never reach past the best or the worst."""
    mean = returns.mean()
    if len(returns) < 2:
        return Estimate(value=mean)
    standard_error = returns.std(ddof=1) / np.sqrt(len(returns))
    low, high = mean + standard_error * stats.t.ppf(TAILS, df=len(returns) - 1)
    return Estimate(value=mean, low=low, high=high)


def summarise(scores: np.ndarray) -> dict[str, np.ndarray]:
    """(R, N, G) -> (R,) for each statistic. The median is over the tasks' means, or over the seeds of a lone task."""
    runs = scores.reshape(len(scores), -1)  # (R, N × G)
    is_one_task = scores.shape[2] == 1
    return {
        "median": np.median(runs if is_one_task else scores.mean(1), axis=1),
        "IQM": stats.trim_mean(runs, proportiontocut=0.25, axis=1),
        "mean": runs.mean(1),
    }


def aggregate(scores: np.ndarray, resamples: int) -> dict[str, Estimate]:
    """The median, IQM and mean of (N, G) scores. The bootstrap is stratified: it draws seeds for each task apart."""
    seeds, tasks = scores.shape
    drawn_seeds = new_generator().integers(seeds, size=(resamples, seeds, tasks))
    resampled = summarise(scores[drawn_seeds, np.arange(tasks)])
    values = summarise(scores[None])
    estimates = {name: percentile_interval(values[name].item(), resampled[name], seeds) for name in values}
    if tasks == 1:
        estimates["mean"] = mean_with_interval(scores[:, 0])
    return estimates


def chance_to_beat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """P(x > y) + P(x = y) / 2 along the last axis, from the Mann-Whitney U statistic."""
    num_x = x.shape[-1]
    ranks = stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)
    wins = ranks[..., :num_x].sum(-1) - num_x * (num_x + 1) / 2
    return wins / (num_x * y.shape[-1])


def improvement(xs: list[np.ndarray], ys: list[np.ndarray], resamples: int) -> Estimate:
    """The probability that a run of x beats a run of y on a random task. Each list has the returns of each task."""
    generator = new_generator()
    values = []
    resampled = []
    for x, y in zip(xs, ys, strict=True):
        values.append(chance_to_beat(x, y))
        drawn_x = generator.choice(x, size=(resamples, len(x)))
        drawn_y = generator.choice(y, size=(resamples, len(y)))
        resampled.append(chance_to_beat(drawn_x, drawn_y))
    return percentile_interval(float(np.mean(values)), np.mean(resampled, axis=0), seeds=min(map(len, xs + ys)))


def profile(scores: list[np.ndarray], thresholds: np.ndarray, resamples: int) -> Band:
    """The share of runs above each threshold, averaged over the tasks."""
    generator = new_generator()
    share = np.zeros(len(thresholds))
    resampled = np.zeros((resamples, len(thresholds)))
    for task_scores in scores:
        seeds = len(task_scores)
        above = (task_scores[:, None] > thresholds).mean(0)  # (T,)
        share += above / len(scores)
        # Of N seeds drawn with replacement, the number above a threshold is binomial.
        levels, level_of = np.unique(above, return_inverse=True)
        drawn = generator.binomial(seeds, levels, size=(resamples, len(levels))) / seeds
        resampled += drawn[:, level_of] / len(scores)
    if min(map(len, scores)) < 2:
        resampled[:] = np.nan
    low, high = np.quantile(resampled, TAILS, axis=0)
    return Band(x=thresholds, value=share, low=low, high=high)


def mean_curve(curves: list[Curve]) -> Band:
    """The mean ± its standard error, over the steps that every seed covers.

    Elsewhere it would be a mean of the lucky ones, as a seed logs no return until one of its episodes ends.
    """
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    first = max(curve.steps[0] for curve in curves)
    last = min(curve.steps[-1] for curve in curves)
    steps = steps[(first <= steps) & (steps <= last)]
    steps = steps[evenly_spaced(len(steps), MAX_CURVE_STEPS)]
    values = np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])  # (N, steps)
    mean = values.mean(0)
    error = values.std(0, ddof=1) / np.sqrt(len(curves)) if len(curves) > 1 else np.nan
    return Band(x=steps, value=mean, low=mean - error, high=mean + error)
