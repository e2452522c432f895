"""Reads the folders that the training scripts write."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from tqdm import tqdm

from reporting.released import INCIDENTAL_FLAGS, SCRIPTS, find_original
from reporting.runs import METRICS, Curve, Flags, Run, Setup, Status, Task, Training, Value, evenly_spaced, make_id

FORMATS = (1, 2)
RECORDS = ("format", "script", "code", "parent", "command", "device", "cores", "versions", "wandb_id")
NOT_SETTINGS = {*RECORDS, *INCIDENTAL_FLAGS, "env_id", "env_kwargs", "seed", "load", "eval_every"}
TIMING_NAME = "timing"  # the --exp-name of the job lists' lone runs
CURVE_POINTS = 50  # with CURVE_DIGITS, this keeps a run's exported curves near 2 kB
CURVE_DIGITS = 5
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError)  # what a broken file can raise


def find_run_folders(root: Path, notes: list[str]) -> Iterator[Path]:
    """At any depth, and through links, but each folder once."""

    def note(error: OSError) -> None:
        notes.append(f"Unreadable: {os.path.relpath(error.filename, root)} ({error.strerror})")

    visited = set()
    for folder, subfolders, files in os.walk(root, onerror=note, followlinks=True):
        place = os.path.realpath(folder)
        if place in visited:
            subfolders.clear()
            continue
        visited.add(place)
        subfolders.sort()
        if "config.json" in files or "result.json" in files:
            yield Path(folder)
            if "wandb" in subfolders and "metrics.jsonl" in files:
                subfolders.remove("wandb")  # the run's own mirror
        else:
            broken = [Path(folder, name) for name in sorted(files) if not Path(folder, name).exists()]
            notes += [f"Unreadable: {link.relative_to(root)} (a link to nothing)" for link in broken]


def one_spelling(value: Value) -> Value:
    """So that m=1 and m=1.0 are one method. A number that Python writes as 1e+30 stays short."""
    return int(value) if isinstance(value, float) and str(value).endswith(".0") else value


def read_task(config: dict) -> Task:
    return Task(
        env_id=str(config["env_id"]),
        env_kwargs=str(config.get("env_kwargs", "{}")),
        env_code=config.get("code", "").partition("+")[2],
    )


def only_evaluates(config: dict) -> bool:
    return bool(config.get("parent")) and config["total_timesteps"] == 0


def lineage(config: dict) -> list[dict]:
    """The configs of the runs that trained this one's weights, the latest first."""
    ancestors = lineage(config["parent"]) if config.get("parent") else []
    return ancestors if only_evaluates(config) else [config, *ancestors]


def other_task(config: dict, parent: dict) -> str | None:
    """The parent's task, if it is not this run's."""
    return None if read_task(parent) == read_task(config) else read_task(parent).name(with_code=True)


def read_training(config: dict) -> Training:
    script = str(config["script"])
    flags = {name: one_spelling(value) for name, value in config.items() if name not in NOT_SETTINGS}
    based_on = find_original(script, flags, libraries=list(config.get("versions", [])))
    flags = SCRIPTS[based_on].added_flags | flags
    if flags["exp_name"] == TIMING_NAME:
        flags["exp_name"] = None
    code = config.get("code", "released" if script in SCRIPTS else "unrecorded")
    parent = lineage(config["parent"])[0] if config.get("parent") else None
    return Training(
        script=script,
        based_on=based_on,
        code=code.partition("+")[0],
        flags=flags,
        parent=read_training(parent) if parent else None,
        parent_task=other_task(config, parent) if parent else None,
    )


def changes_in_evaluation(own: Training, parent: Training) -> Flags:
    before = parent.flags | {"script": parent.script, "code": parent.code, "trained_on": None, "total_timesteps": 0}
    after = own.flags | {"script": own.script, "code": own.code, "trained_on": own.parent_task}
    return {name: value for name, value in after.items() if value != before.get(name)}


def read_setup(config: dict) -> Setup:
    training = read_training(config)
    evaluation = None
    if only_evaluates(config) and training.parent:
        evaluation = changes_in_evaluation(training, training.parent)
        training = training.parent
    return Setup(
        task=read_task(config),
        training=training,
        evaluation=evaluation,
        is_timing=config.get("exp_name") == TIMING_NAME,
    )


def rows_with(metric: str, lines: list[bytes]) -> list[bytes]:
    """Evenly spaced ones among the lines that have the metric. Most are in every line, which saves the search."""
    quoted = f'"{metric}"'.encode()
    rows = [lines[i] for i in evenly_spaced(len(lines), CURVE_POINTS)]
    if all(quoted in row for row in rows):
        return rows
    rows = [line for line in lines if quoted in line]
    return [rows[i] for i in evenly_spaced(len(rows), CURVE_POINTS)]


def read_curves(path: Path) -> tuple[dict[str, Curve], bool]:
    """Evenly spaced points of each metric, and whether a row was damaged. Few are parsed, as Craftax logs 60 MB."""
    with path.open("rb", buffering=2**20) as file:  # the default buffer is slow for Craftax's long rows
        lines = file.readlines()
    whole_lines = [line for line in lines if line.endswith((b"}\n", b"}\r\n", b"}"))]
    is_damaged = len(whole_lines) < len(lines)
    parse = cache(json.loads)
    curves = {}
    for metric in METRICS:
        points = {}
        for line in rows_with(metric, whole_lines):
            try:
                row = parse(line)
                if math.isfinite(row[metric]):
                    points[int(row["global_step"])] = float(f"{row[metric]:.{CURVE_DIGITS}g}")
            except DAMAGE:
                is_damaged = True
        if points:
            curves[metric] = Curve.from_points(points)
    return curves, is_damaged


def with_curves(run: Run, folder: Path) -> Run:
    if run.setup.evaluation is not None or run.setup.is_timing:
        return run
    try:
        curves, is_damaged = read_curves(folder / "metrics.jsonl")
    except OSError:
        return replace(run, problem=run.problem or "Unreadable metrics.jsonl, so a score but no curves")
    problem = "Damaged rows of metrics.jsonl were skipped" if is_damaged else ""
    return replace(run, curves=curves, problem=run.problem or problem)


def with_result(run: Run, folder: Path) -> Run:
    result = json.loads((folder / "result.json").read_bytes())
    if not math.isfinite(result["eval_return"]):
        raise ValueError("the score is not finite")
    return replace(
        run,
        status=Status.FINISHED,
        problem="",
        eval_return=float(result["eval_return"]),
        eval_episodes=len(result["eval_returns"]),
        eval_capped=int(result["eval_capped"]),
        train_seconds=round(float(result["train_seconds"]), 3),
        runs_together=int(result.get("runs_together", 1)),
    )


def with_outcome(run: Run, folder: Path) -> Run:
    if (folder / "result.json").exists():
        try:
            return with_curves(with_result(run, folder), folder)
        except DAMAGE as error:
            return replace(run, status=Status.UNREADABLE, problem=f"Unreadable result.json ({type(error).__name__})")
    if (folder / "diverged.json").exists():
        problem = "Diverged"
        with suppress(*DAMAGE):
            problem += f" at step {json.loads((folder / 'diverged.json').read_bytes())['global_step']}"
        return with_curves(replace(run, status=Status.DIVERGED, problem=problem), folder)
    return run


def read_run(folder: Path, shown_as: str) -> Run:
    config = json.loads((folder / "config.json").read_bytes())
    if config["format"] not in FORMATS:
        raise ValueError(f"format {config['format']} is unknown")
    cores = f", {config['cores']} core{'s' * (config['cores'] != 1)}" if "cores" in config else ""
    run = Run(
        id="",
        folder=shown_as,
        setup=read_setup(config),
        seed=int(config["seed"]),
        training_seeds=tuple(int(trained["seed"]) for trained in lineage(config)),
        status=Status.UNFINISHED,
        problem="Unfinished",
        device=f"{config.get('device')}{cores}",
        curves={},
    )
    run = with_outcome(run, folder)
    # wandb_id is drawn once for each folder, so it tells a second training from a copy of the first.
    identity = [run.slot, run.status, run.eval_return, config.get("wandb_id")]
    return replace(run, id=make_id(json.dumps(identity)))


def read_folders(root: Path, notes: list[str]) -> list[Run]:
    """The runs below `root`. A folder that does not say which run it holds is added to `notes`."""
    runs = []
    for folder in tqdm(list(find_run_folders(root, notes)), "reading", leave=False, disable=None):
        relative = folder.resolve().name if folder == root else folder.relative_to(root).as_posix()
        shown_as = os.fsencode(relative).decode(errors="replace")
        try:
            runs.append(read_run(folder, shown_as))
        except DAMAGE as error:
            reason = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            notes.append(f"Unreadable config.json ({reason}): {shown_as}")
    return runs
