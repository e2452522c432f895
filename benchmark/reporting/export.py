"""Writes runs as three CSV files, and reads them back."""

import csv
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from reporting.released import SCRIPTS
from reporting.runs import METRICS, Curve, Run, Setup, Status, Task, Training, make_id
from reporting.suites import Suite

SCORE_COLUMNS = (
    "method",
    "env_id",
    "seed",
    "eval_return",
    "score",
    "eval_capped",
    "train_seconds",
    "folder",
    "status",
    "eval_policy",
    "eval_episodes",
    "training_seeds",
    "runs_together",
    "device",
    "problem",
    "run",
    "setup",
)
SETUP_COLUMNS = ("setup", "json")
CURVE_COLUMNS = ("run", "global_step", *METRICS)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")  # a spreadsheet runs such text, unless a ' comes first

Row = dict[str, str | float]


def to_cell(value: str | float) -> str | float:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(FORMULA_STARTS) else value
    return "" if math.isnan(value) else value


def to_text(cell: str) -> str:
    return cell.removeprefix("'")


def to_int(cell: str) -> int:
    """A spreadsheet may write 1E+09."""
    return int(float(cell))


def write_rows(path: Path, columns: tuple[str, ...], rows: Iterable[Row]) -> None:
    """The file is replaced only once the new one is whole."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows({name: to_cell(value) for name, value in row.items()} for row in rows)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def score_row(run: Run, label: str, score: float) -> Row:
    return {
        "method": label,
        "env_id": run.setup.task.env_id,
        "seed": run.seed,
        "eval_return": run.eval_return,
        "score": score,
        "eval_capped": run.eval_capped,
        "train_seconds": run.train_seconds,
        "folder": run.folder,
        "status": run.status,
        "eval_policy": run.setup.eval_policy,
        "eval_episodes": run.eval_episodes,
        "training_seeds": " ".join(map(str, run.training_seeds)),
        "runs_together": run.runs_together,
        "device": run.device,
        "problem": run.problem,
        "run": run.id,
        "setup": make_id(run.setup.key),
    }


def curve_rows(run: Run) -> list[Row]:
    rows: dict[int, Row] = {}
    for metric, curve in run.curves.items():
        for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True):
            rows.setdefault(step, {"run": run.id, "global_step": step})[metric] = value
    return [rows[step] for step in sorted(rows)]


def write_export(folder: Path, suites: list[Suite]) -> None:
    """Every run, whichever methods the page shows."""
    runs = []
    scores = []
    for suite in suites:
        for method in suite.methods:
            for task, run in method.all_runs:
                runs.append(run)
                label = f"{method.label} [timing]" if run.setup.is_timing else method.label
                scores.append(score_row(run, label, score=float(suite.normalise(task, run.eval_return))))
    setups = sorted({run.setup.key for run in runs})
    write_rows(folder / "setups.csv", SETUP_COLUMNS, ({"setup": make_id(key), "json": key} for key in setups))
    write_rows(folder / "curves.csv", CURVE_COLUMNS, (row for run in runs for row in curve_rows(run)))
    write_rows(folder / "scores.csv", SCORE_COLUMNS, scores)  # last, so that it names nothing that the others lack


@contextmanager
def reading_rows(path: Path, columns: tuple[str, ...]) -> Iterator[Iterator[dict[str, str]]]:
    """Any damage stops the command, because an export that is read in part would be written back in part."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, strict=True)
            if missing := [name for name in columns if name not in (reader.fieldnames or [])]:
                sys.exit(f"{path} lacks the column {missing[0]!r}. It needs all its columns, with commas between them.")
            yield (whole_row(row) for row in reader if any(row.values()))
    except OSError as error:
        sys.exit(f"{path} cannot be read ({error.strerror}). An export is scores.csv, setups.csv and curves.csv.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not in UTF-8. Save it again as CSV in UTF-8.")
    except (csv.Error, ValueError, LookupError, TypeError, OverflowError) as error:
        sys.exit(f"{path} is damaged in line {reader.reader.line_num} ({type(error).__name__}: {error})")


def whole_row(row: dict[str, str]) -> dict[str, str]:
    if None in row or None in row.values():
        raise ValueError("the row has too many or too few cells")
    return row


def parse_training(fields: dict) -> Training:
    return Training(
        script=fields["script"],
        based_on=fields["based_on"],
        code=fields["code"],
        flags=SCRIPTS[fields["based_on"]].added_flags | fields["flags"],
        parent=parse_training(fields["parent"]) if fields["parent"] else None,
        parent_task=fields["parent_task"],
    )


def parse_setup(text: str) -> Setup:
    fields = json.loads(text)
    return Setup(
        task=Task(**fields["task"]),
        training=parse_training(fields["training"]),
        evaluation=fields["evaluation"],
        is_timing=fields["is_timing"],
    )


def read_curves(path: Path) -> dict[str, dict[str, Curve]]:
    """By run, then by metric."""
    points: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    with reading_rows(path, CURVE_COLUMNS) as rows:
        for row in rows:
            step = to_int(row["global_step"])
            for metric in METRICS:
                if row[metric]:
                    points[row["run"], metric][step] = float(row[metric])
    curves: dict[str, dict[str, Curve]] = defaultdict(dict)
    for (run_id, metric), values in points.items():
        curves[run_id][metric] = Curve.from_points(values)
    return curves


def parse_run(row: dict[str, str], setups: dict[str, Setup], curves: dict[str, Curve]) -> Run:
    if row["setup"] not in setups:
        raise ValueError(f"setups.csv lacks {row['setup']}")
    run = Run(
        id=row["run"],
        folder=to_text(row["folder"]),
        setup=setups[row["setup"]],
        seed=to_int(row["seed"]),
        training_seeds=tuple(map(to_int, row["training_seeds"].split())),
        status=Status(row["status"]),
        problem=to_text(row["problem"]),
        device=to_text(row["device"]),
        curves=curves,
        eval_return=float(row["eval_return"] or np.nan),
        eval_episodes=to_int(row["eval_episodes"]),
        eval_capped=to_int(row["eval_capped"]),
        train_seconds=float(row["train_seconds"] or np.nan),
        runs_together=to_int(row["runs_together"]),
    )
    if run.status == Status.FINISHED and not math.isfinite(run.eval_return):
        raise ValueError("a finished run needs an eval_return")
    return run


def read_export(folder: Path, notes: list[str]) -> list[Run]:
    """The export in this very folder. One further down is an earlier report, whose runs may have been deleted since."""
    scores = folder / "scores.csv"
    if not (folder / "setups.csv").exists():
        if not scores.exists():
            return []
        if b"training_seeds" not in scores.read_bytes():
            notes.append(f"Left out, as it records no settings: scores.csv in {folder.resolve().name}")
            return []
    with reading_rows(folder / "setups.csv", SETUP_COLUMNS) as rows:
        setups = {row["setup"]: parse_setup(row["json"]) for row in rows}
    curves = read_curves(folder / "curves.csv")
    with reading_rows(scores, SCORE_COLUMNS) as rows:
        return [parse_run(row, setups, curves[row["run"]]) for row in rows]
