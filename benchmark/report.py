"""From run folders, or from an earlier report's export, to a Markdown page, figures and CSV files.

    python benchmark/report.py runs
    python benchmark/report.py runs benchmark/results --methods "my_fork m=1.2 as Mine" "RePPO m=1.2" PQN

A method is one script's code with one value for each of its settings. Only a method's seeds are ever pooled.
docs/report.md is the manual, and reporting/__init__.py lists the parts.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from reporting.export import read_export, write_export
from reporting.folders import read_folders
from reporting.page import build_page, choose_figures, write_page
from reporting.paper import Scale
from reporting.runs import Run, merge
from reporting.suites import assign_styles, check_reference, choose_methods, group_suites

ARCHIVE_FILE = "ARCHIVE.txt"
ARCHIVE_TEXT = "This export may be the only record of its runs, so a report that is written here must also read it.\n"


@dataclass(frozen=True)
class Args:
    """Compare runs, and export their scores and curves."""

    inputs: tyro.conf.Positional[tuple[Path, ...]]  # folders with runs at any depth, or with an earlier export
    output_dir: Path | None = None  # None = the folder `report` in the first input
    methods: tuple[str, ...] = ()  # show only these, in this order: each is "LABEL" or "LABEL as NEW NAME"
    reference: str | None = None  # tested against the others; None = the first of --methods, or RePPO's defaults
    aggregate: Annotated[tuple[tuple[str, float, float], ...], tyro.conf.arg(metavar="[TASK LOW HIGH ...]")] = ()
    """aggregate these tasks, each with the returns that score 0 and 1"""
    figures: tuple[str, ...] = ("*",)  # draw only the figures with these names, in which * is any text; none if empty
    width: float = 5.5  # of each figure in inches, at which its text has 8 points
    resamples: int = 2000  # of each bootstrap interval

    def __post_init__(self) -> None:
        if not self.inputs:
            sys.exit("Name at least one folder of runs, as in: python benchmark/report.py runs")
        for folder in self.inputs:
            if not folder.is_dir() and folder != self.output_dir:  # an export starts with no folder
                sys.exit(f"{folder} is not a folder. An input is a folder with runs, or with an export's scores.csv.")
        if not 100 <= self.resamples <= 100_000:
            sys.exit("--resamples must be from 100 to 100000")
        if not 3 <= self.width <= 20:
            sys.exit("--width must be from 3 to 20 inches")
        for task, low, high in self.aggregate:
            if not -math.inf < low < high < math.inf:
                sys.exit(f"--aggregate needs a finite LOW below a finite HIGH for {task}")
        if (self.output / ARCHIVE_FILE).exists() and not self.is_merging:
            sys.exit(f"The runs in {self.output} would be lost. Name it as an input too, or change --output-dir.")

    @property
    def output(self) -> Path:
        return self.output_dir or self.inputs[0] / "report"

    @property
    def is_merging(self) -> bool:
        return self.output.resolve() in [folder.resolve() for folder in self.inputs]


def read_inputs(inputs: tuple[Path, ...], notes: list[str]) -> list[Run]:
    found = []
    for folder in filter(Path.exists, inputs):
        found += read_export(folder, notes)
        found += read_folders(folder, notes)
    runs = merge(found)
    notes += sorted(f"{run.problem}: {run.folder}" for run in runs if run.problem)
    if not any(run.has_ended for run in runs):
        sys.exit("\n".join([*notes, f"There is no finished run in {', '.join(map(str, inputs))}"]))
    return runs


def main(args: Args) -> None:
    notes: list[str] = []
    runs = read_inputs(args.inputs, notes)
    own_scales = {task: Scale(low=low, high=high) for task, low, high in args.aggregate}
    suites = group_suites(runs, own_scales, notes)

    shown = choose_methods(suites, args.methods) if args.methods else suites
    if args.reference:
        check_reference(shown, args.reference)
    assign_styles(shown)
    page = choose_figures(build_page(shown, args.reference, args.resamples, notes), args.figures)

    try:
        args.output.mkdir(parents=True, exist_ok=True)
        write_export(args.output, suites)
        if args.is_merging:
            (args.output / ARCHIVE_FILE).write_text(ARCHIVE_TEXT)
        write_page(args.output, page, args.width)
    except OSError as error:
        sys.exit(f"{args.output} cannot be written to ({error.strerror}). Free some space, or change --output-dir.")
    print("\n".join([*notes, f"Wrote {args.output / 'report.md'}, and exported {len(runs)} runs beside it"]))


if __name__ == "__main__":
    main(tyro.cli(Args))
