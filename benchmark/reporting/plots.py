"""Chooses the figures of a comparison, and gathers what each one shows."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from reporting.comparison import Comparison, Timing, played_tasks, sweeps_over_m
from reporting.estimates import mean_curve, mean_with_interval, profile
from reporting.figures import Entry, Interval, SweepPoint, plot_bands, plot_effect_of_m, plot_intervals
from reporting.labels import spell
from reporting.methods import Method
from reporting.paper import MINATAR_SWEEP_ONLY, SCALES
from reporting.runs import METRICS, Curve, Flags

WHOLE_METHOD: Flags = {"use_baseline": True, "replace_q": True}  # Figure 7's ablations turn one of these off
PROFILE_THRESHOLDS = 100


class Plot(NamedTuple):
    name: str
    draw: Callable[[float], Figure]  # at a width in inches


def entry(method: Method, tasks: Iterable[str]) -> Entry:
    """A method's failed seeds stand beside its name."""
    failures = method.failures(tasks)
    return Entry(name=f"{method.name} ({failures})" if failures else method.name, style=method.style)


def title(task: str) -> str:
    if task in SCALES["MinAtar"]:
        return task.removeprefix("minatar-").replace("_", " ").title()
    if task in SCALES["MiniGrid"]:
        return task.removeprefix("MiniGrid-").removeprefix("Simple").removesuffix("-v0")
    return task


def score_name(comparison: Comparison) -> str:
    if comparison.suite.is_raw:
        unit = "return"
    elif comparison.suite.name.startswith("Craftax"):
        unit = "% of the maximum return"
    else:
        unit = "normalised score"
    return f"{unit} ({comparison.eval_policy})"


def scope(comparison: Comparison) -> str:
    tasks = comparison.common_tasks
    return title(tasks[0]) if len(tasks) == 1 else f"{comparison.suite.name}, {len(tasks)} tasks"


def draw_returns(comparison: Comparison, width: float) -> Figure:
    entries = {method: entry(method, comparison.tasks) for method in comparison.methods}
    panels: dict[str, dict[Entry, Interval]] = {title(task): {} for task in comparison.tasks}
    for task in comparison.tasks:
        for method in comparison.methods:
            if len(returns := method.returns(task)):
                interval = Interval(estimate=mean_with_interval(returns), seeds=tuple(returns))
                panels[title(task)][entries[method]] = interval
    note = "Ticks are means, bars their 95% t intervals, and dots single seeds."
    return plot_intervals(panels, list(entries.values()), f"final return ({comparison.eval_policy})", note, width)


def draw_aggregates(comparison: Comparison, width: float) -> Figure:
    panels: dict[str, dict[Entry, Interval]] = {}
    for method, estimates in comparison.aggregates.items():
        for statistic, estimate in estimates.items():
            panels.setdefault(statistic, {})[entry(method, comparison.common_tasks)] = Interval(estimate=estimate)
    note = f"{scope(comparison)}. Bars are 95% confidence intervals."
    return plot_intervals(panels, list(panels["mean"]), score_name(comparison), note, width)


def draw_improvement(comparison: Comparison, width: float) -> Figure:
    tasks = comparison.common_tasks
    chances = comparison.overall_improvements
    intervals = {entry(method, tasks): Interval(estimate=chance) for method, chance in chances.items()}
    xlabel = f"probability that {entry(comparison.reference, tasks).name} beats the method ({comparison.eval_policy})"
    note = "Bars are 95% bootstrap intervals."
    return plot_intervals({scope(comparison): intervals}, list(intervals), xlabel, note, width, unit="probability")


def draw_profiles(comparison: Comparison, methods: list[Method], resamples: int, width: float) -> Figure:
    tasks = comparison.common_tasks
    scores = {
        entry(method, tasks): [comparison.suite.normalise(task, method.ranked_returns(task)) for task in tasks]
        for method in methods
    }
    pooled = np.concatenate([column for columns in scores.values() for column in columns])
    finite = pooled[np.isfinite(pooled)]
    margin = 0.05 * (np.ptp(finite) or 1)  # so that each line starts at its top and ends at 0
    thresholds = np.linspace(finite.min() - margin, finite.max() + margin, PROFILE_THRESHOLDS)
    bands = {key: profile(columns, thresholds, resamples) for key, columns in scores.items()}
    note = "Performance profiles. Bands are pointwise 95% bootstrap intervals."
    xlabel = f"τ: {score_name(comparison)}"
    return plot_bands({scope(comparison): bands}, list(bands), xlabel, "share of runs above τ", note, width)


def draw_effect_of_m(comparison: Comparison, sweeps: list[list[Method]], width: float) -> Figure:
    tasks = comparison.common_tasks
    points = {}
    for sweep in sweeps:
        first = sweep[0]
        name = first.label.replace(f" {spell('m', first.m)}", "", 1)
        points[name] = [
            SweepPoint(
                m=method.m or 0,
                entry=entry(method, tasks),
                estimates=comparison.aggregates[method],
                failures=method.failures(tasks),
            )
            for method in sweep
        ]
    swept = {method for sweep in sweeps for method in sweep}
    baselines = {
        entry(method, tasks): estimates
        for method, estimates in comparison.aggregates.items()
        if method not in swept and not is_ablation(method)
    }
    note = f"{scope(comparison)}. Bars are 95% confidence intervals, and level lines are the baselines."
    return plot_effect_of_m(points, baselines, score_name(comparison), note, width)


def curves_of(method: Method, task: str, metric: str) -> list[Curve]:
    """A run that was evaluated only at its end has a point, and no curve."""
    curves = [run.curves[metric] for run in method.finished(task) if metric in run.curves]
    return [curve for curve in curves if len(curve.steps) > 1]


def draw_curves(comparison: Comparison, methods: list[Method], metric: str, width: float) -> Figure:
    entries = {method: entry(method, comparison.tasks) for method in methods}
    panels = {}
    for task in comparison.tasks:
        curves = {method: curves_of(method, task, metric) for method in methods}
        if bands := {entries[method]: mean_curve(own) for method, own in curves.items() if own}:
            panels[title(task)] = bands
    ylabel = f"{comparison.eval_policy} return" if metric == "eval/return" else METRICS[metric]
    note = "Lines are means over seeds, and bands ± one standard error."
    return plot_bands(panels, list(entries.values()), "steps", ylabel, note, width)


def draw_timings(timings: list[Timing], methods: list[Method], width: float) -> Figure:
    entries = {method: entry(method, tasks=[]) for method in methods}
    devices = {timing.device for timing in timings}
    panels = {}
    for timing in timings:
        heading = title(timing.task) if len(devices) == 1 else f"{title(timing.task)} on {timing.device}"
        panels[heading] = {
            entries[method]: Interval(estimate=mean_with_interval(np.array(seconds)), seeds=tuple(seconds))
            for method, seconds in timing.seconds.items()
        }
    xlabel = "seconds to train a lone run" + (f" on {timings[0].device}" if len(devices) == 1 else "")
    note = "Ticks are means, bars their 95% t intervals, and dots single runs."
    return plot_intervals(panels, list(entries.values()), xlabel, note, width, unit="time")


def is_ablation(method: Method) -> bool:
    return any(method.training.flags.get(name) is False for name in WHOLE_METHOD)


def curve_views(comparison: Comparison) -> dict[str, list[Method]]:
    """The methods that share a figure of lines, by the prefix of its name. As in the paper, studies stand apart."""
    methods = comparison.methods
    views = {}
    aside = []
    long_sweeps = [sweep for sweep in sweeps_over_m(methods) if len(sweep) > 2]
    for number, sweep in enumerate(long_sweeps, start=1):
        views[f"m_sweep_{number}_"] = sweep
        sweep_only = [method for method in sweep if method.m in MINATAR_SWEEP_ONLY]
        if comparison.suite.name == "MinAtar" and sweep_only != sweep:
            aside += sweep_only
    if ablations := list(filter(is_ablation, methods)):
        restored = [method.training.flags | WHOLE_METHOD for method in ablations]
        views["ablations_"] = [method for method in methods if method.training.flags in restored] + ablations
        aside += ablations
    main = [method for method in methods if comparison.suite.is_chosen or method not in aside] or methods
    return {"": main} | {prefix: members for prefix, members in views.items() if members != main}


def list_plots(comparison: Comparison, resamples: int) -> Iterator[Plot]:
    views = curve_views(comparison)
    if any(played_tasks(method) for method in comparison.methods):
        yield Plot(name="returns", draw=partial(draw_returns, comparison))
    if comparison.aggregates:
        yield Plot(name="aggregates", draw=partial(draw_aggregates, comparison))
    if comparison.overall_improvements:
        yield Plot(name="improvement", draw=partial(draw_improvement, comparison))
    if scored := [method for method in views[""] if method in comparison.aggregates]:
        yield Plot(name="profiles", draw=partial(draw_profiles, comparison, scored, resamples))
    if sweeps := sweeps_over_m(list(comparison.aggregates)):
        yield Plot(name="effect_of_m", draw=partial(draw_effect_of_m, comparison, sweeps))
    for prefix, methods in views.items():
        for metric, name in METRICS.items():
            drawn = [method for method in methods if any(curves_of(method, task, metric) for task in method.runs)]
            is_whole_study = len(drawn) == len(methods)  # the job lists do not evaluate the studies during training
            if drawn and (is_whole_study or not prefix):
                draw = partial(draw_curves, comparison, drawn, metric)
                yield Plot(name=prefix + name.replace(" ", "_"), draw=draw)
