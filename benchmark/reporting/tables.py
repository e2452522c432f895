"""The page's numbers, as Markdown. Each function gives a caption and its table."""

import re

import numpy as np

from reporting.comparison import Comparison, Timing
from reporting.estimates import Estimate, mean_with_interval
from reporting.labels import added_flags, changed_flags, spell_all
from reporting.methods import Method
from reporting.paper import TABLE_1
from reporting.suites import Suite

DIGITS = 4
MARKUP = re.compile(r"[\\`*|<>\[\]$&~#]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word is harmless


def plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def number(value: float) -> str:
    """Significant digits, so that small returns keep theirs. A large one keeps all before the point."""
    return f"{value:.0f}" if abs(value) >= 10 ** (DIGITS - 1) else f"{value:.{DIGITS}g}"


def with_interval(estimate: Estimate | None) -> str:
    if estimate is None:
        return "none"
    if np.isnan(estimate.low):
        return number(estimate.value)
    return f"{number(estimate.value)} ({number(estimate.low)} to {number(estimate.high)})"


def with_deviation(values: np.ndarray) -> str:
    if len(values) == 0:
        return "none"
    return number(values.mean()) + (f" ({number(values.std(ddof=1))})" if len(values) > 1 else "")


def with_seeds(text: str, method: Method, task: str) -> str:
    parts = [text, f"n={len(method.finished(task))}", method.failures([task])]
    return ", ".join(filter(None, parts)) if task in method.runs else "none"


def table(caption: str, header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(map(plain, row))} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([plain(caption), "", *lines])


def aggregates_table(comparison: Comparison) -> str:
    suite = comparison.suite
    tasks = comparison.common_tasks
    statistics = ["median", "IQM", "mean"]
    if len(tasks) == 1:
        caption = "The median, the interquartile mean (IQM) and the mean over the seeds, with 95% intervals."
    else:
        caption = "The median of the tasks' means, and the interquartile mean (IQM) and the mean of all runs, with 95% "
        caption += "stratified bootstrap intervals."
    if suite.is_raw:
        caption += f" These are returns on {', '.join(tasks)}."
    else:
        constants = "; ".join(f"{task} ({suite.scales[task].low:g}, {suite.scales[task].high:g})" for task in tasks)
        caption += f" Score = (return − a) / (b − a), with (a, b) = {constants}."

    rows = []
    for method in comparison.methods:
        failures = method.failures(tasks)
        seeds = f"{comparison.seeds[method]} ({failures})" if failures else str(comparison.seeds[method])
        estimates = comparison.aggregates.get(method, {})
        rows.append([method.name, seeds, *(with_interval(estimates.get(name)) for name in statistics)])
    return table(caption, ["method", "seeds", *statistics], rows)


def returns_table(comparison: Comparison) -> str:
    rows = []
    for method in comparison.methods:
        cells = []
        for task in comparison.tasks:
            returns = method.returns(task)
            estimate = mean_with_interval(returns) if len(returns) else None
            cells.append(with_seeds(with_interval(estimate), method, task))
        runs = [run for task in comparison.tasks for run in method.finished(task)]
        capped = f"{sum(run.eval_capped for run in runs)} of {sum(run.eval_episodes for run in runs)}"
        rows.append([method.name, *cells, capped])
    caption = "The mean evaluation return of the n seeds that finished, with its 95% t interval."
    return table(caption, ["method", *comparison.tasks, "capped episodes"], rows)


def paper_table(comparison: Comparison) -> str:
    """Craftax, as in Table 1."""
    (task,) = comparison.tasks
    rows = []
    for method in comparison.methods:
        ours = with_deviation(comparison.suite.normalise(task, method.returns(task)))
        rows.append([method.name, with_seeds(ours, method, task), TABLE_1.get(method.label, "none")])
    caption = "The percentage of the maximum return: the mean (standard deviation) over the seeds. "
    caption += "The paper's figures are for 5 seeds of 1B steps, at the default settings."
    return table(caption, ["method", "ours", "the paper's Table 1"], rows)


def improvement_table(comparison: Comparison) -> str:
    has_overall = len(comparison.common_tasks) > 1
    rows = []
    for method, by_task in comparison.improvements.items():
        overall = [with_interval(comparison.overall_improvements.get(method))] if has_overall else []
        rows.append([method.name, *overall, *(with_interval(by_task.get(task)) for task in comparison.tasks)])
    caption = f"The probability of improvement: the chance that a run of {comparison.reference.name} beats a run of "
    caption += "each method, with its 95% bootstrap interval. A tie counts as half, and a diverged run loses."
    return table(caption, ["against", *(["aggregate"] if has_overall else []), *comparison.tasks], rows)


def timing_table(timings: list[Timing], methods: list[Method]) -> str:
    def cell(seconds: list[float]) -> str:
        return f"{with_deviation(np.array(seconds))}, n={len(seconds)}" if seconds else "none"

    rows = [[method.name, *(cell(timing.seconds.get(method, [])) for timing in timings)] for method in methods]
    caption = "The seconds that a lone run trains, without compilation or evaluation: the mean (standard deviation)."
    return table(caption, ["method", *(f"{timing.task} on {timing.device}" for timing in timings)], rows)


def settings_table(suite: Suite) -> str:
    rows = []
    for method in suite.methods:
        training = method.training
        settings = " ".join(spell_all(changed_flags(training) | added_flags(training)))
        devices = "; ".join(sorted({run.device for _, run in method.all_runs}))
        rows.append([method.label, method.new_name or "", f"{training.script}.py", training.code, settings, devices])
    caption = "Each method's label, and how its settings differ from the defaults of the released script."
    return table(caption, ["label", "shown as", "script", "code", "settings", "devices"], rows)
