"""Sets the methods of one suite side by side, under one --eval-policy."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from reporting.estimates import Estimate, aggregate, improvement
from reporting.labels import changed_flags, own_name
from reporting.methods import Method
from reporting.released import SCRIPTS
from reporting.runs import Run, Status
from reporting.suites import Suite, answers_to


@dataclass(frozen=True)
class Comparison:
    suite: Suite
    eval_policy: str
    methods: list[Method]
    tasks: list[str]  # that any method has
    common_tasks: list[str]  # that the aggregates cover
    seeds: dict[Method, int]  # of each task, in the aggregates
    aggregates: dict[Method, dict[str, Estimate]]
    reference: Method
    improvements: dict[Method, dict[str, Estimate]]  # the reference's chance to beat each method, by task
    overall_improvements: dict[Method, Estimate]  # and over the common tasks


@dataclass(frozen=True)
class Timing:
    """Lone runs of one task on one kind of device."""

    task: str
    device: str
    seconds: dict[Method, list[float]]


def played_tasks(method: Method) -> frozenset[str]:
    return frozenset(task for task, runs in method.runs.items() if any(run.has_ended for run in runs))


def choose_common_tasks(methods: list[Method]) -> list[str]:
    """The set of tasks that compares the most: its size times the number of methods that have played it all."""
    played = [played_tasks(method) for method in methods]
    candidates = {one & other for one in set(played) for other in set(played)}

    def coverage(tasks: list[str]) -> int:
        return len(tasks) * sum(own.issuperset(tasks) for own in played)

    return max(sorted(map(sorted, candidates)), key=coverage)


def choose_reference(suite: Suite, methods: list[Method], given: str | None) -> Method:
    """The one that --reference names, or the first of --methods, or else the method nearest to RePPO's defaults."""

    def distance(method: Method) -> tuple[bool, bool, bool, int, bool]:
        training = method.training
        is_reppo = training.flags.get("algo") == "reppo" and not own_name(training)
        is_plain = training.code == "released" and not training.parent
        has_default_m = method.m == SCRIPTS[training.based_on].defaults.get("m")
        return not played_tasks(method), not is_reppo, not is_plain, len(changed_flags(training)), not has_default_m

    named = [method for method in methods if given and answers_to(method, given)]
    if named:
        return named[0]
    return methods[0] if suite.is_chosen else min(methods, key=distance)


def score_matrix(suite: Suite, method: Method, tasks: list[str], notes: list[str]) -> np.ndarray:
    """(seeds, tasks), with equally many seeds of each task, so that no task weighs more than another."""
    columns = [suite.normalise(task, method.returns(task)) for task in tasks]
    seeds = min(map(len, columns))
    if lacking := [task for task, column in zip(tasks, columns, strict=True) if len(column) == 0]:
        notes.append(f"No score, so not in the aggregates: {method.label} on {', '.join(lacking)}")
    elif any(len(column) > seeds for column in columns):
        notes.append(f"The aggregates of {method.label} on {suite.name} use the first {seeds} seeds of each task")
    return np.stack([column[:seeds] for column in columns], axis=1)


def compare(
    suite: Suite, eval_policy: str, given_reference: str | None, resamples: int, notes: list[str]
) -> Comparison:
    methods = [method for method in suite.methods if method.runs and method.eval_policy == eval_policy]
    tasks = [task for task in suite.scales if any(task in method.runs for method in methods)]
    common_tasks = choose_common_tasks(methods) or tasks
    matrices = {method: score_matrix(suite, method, common_tasks, notes) for method in methods}
    reference = choose_reference(suite, methods, given_reference)

    def chance_to_beat(method: Method, some_tasks: list[str]) -> Estimate:
        ours = [reference.ranked_returns(task) for task in some_tasks]
        theirs = [method.ranked_returns(task) for task in some_tasks]
        return improvement(ours, theirs, resamples)

    improvements = {}
    overall_improvements = {}
    for method in methods:
        both_played = played_tasks(method) & played_tasks(reference)
        if method is not reference and both_played:
            improvements[method] = {task: chance_to_beat(method, [task]) for task in both_played}
            if both_played.issuperset(common_tasks):
                overall_improvements[method] = chance_to_beat(method, common_tasks)

    return Comparison(
        suite=suite,
        eval_policy=eval_policy,
        methods=methods,
        tasks=tasks,
        common_tasks=common_tasks,
        seeds={method: len(matrix) for method, matrix in matrices.items()},
        aggregates={method: aggregate(matrix, resamples) for method, matrix in matrices.items() if len(matrix)},
        reference=reference,
        improvements=improvements,
        overall_improvements=overall_improvements,
    )


def sweeps_over_m(methods: list[Method]) -> list[list[Method]]:
    """The sets of methods that differ only in m."""
    families = defaultdict(list)
    for method in methods:
        if method.m is not None:
            without_m = replace(method.training, flags=method.training.flags | {"m": None})
            families[without_m.key, str(method.evaluation)].append(method)
    return [sorted(family, key=lambda method: method.m or 0) for family in families.values() if len(family) > 1]


def is_lone(run: Run) -> bool:
    return run.status == Status.FINISHED and run.runs_together == 1 and run.setup.evaluation is None


def time_task(suite: Suite, task: str) -> Timing | None:
    """From the timing runs, or else from any lone runs, on the device that has the most methods."""
    timing = [(method, run) for method in suite.methods for run in method.timing_runs.get(task, []) if is_lone(run)]
    others = [(method, run) for method in suite.methods for run in method.finished(task) if is_lone(run)]
    by_device: dict[str, dict[Method, list[float]]] = defaultdict(lambda: defaultdict(list))
    for method, run in timing or others:
        by_device[run.device][method].append(run.train_seconds)
    if not by_device:
        return None
    device = max(sorted(by_device), key=lambda device: len(by_device[device]))
    return Timing(task=task, device=device, seconds=dict(by_device[device]))
