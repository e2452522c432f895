"""Puts the page together, and writes it with its figures."""

import re
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import matplotlib.style
from matplotlib.layout_engine import ConstrainedLayoutEngine
from tqdm import tqdm

from reporting import tables
from reporting.comparison import compare, time_task
from reporting.figures import STYLE
from reporting.plots import Plot, draw_timings, list_plots
from reporting.released import SCRIPTS
from reporting.suites import Suite
from reporting.tables import plain

TITLE = "# Results"
MAX_STEM_LENGTH = 100  # file systems allow 255 bytes in a name

Block = str | Plot  # a paragraph or a figure


def file_stem(name: str, taken: set[str]) -> str:
    """The start of a figure's file name: safe on any file system, and unlike those `taken`, which it joins."""
    stem = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[:MAX_STEM_LENGTH].strip("_")
    while stem.lower() in taken:
        stem += "+"
    taken.add(stem.lower())
    return stem


def describe_suite(
    suite: Suite, reference: str | None, resamples: int, stems: set[str], notes: list[str]
) -> list[Block]:
    blocks: list[Block] = [f"## {plain(suite.name)}"]
    if suite.shared_settings:
        blocks.append(plain(f"All methods have {', '.join(suite.shared_settings)}."))

    suite_stem = file_stem(suite.name, stems)
    usual_policy = SCRIPTS[suite.methods[0].training.based_on].defaults["eval_policy"]
    policies = {method.eval_policy for method in suite.methods if method.runs}
    for policy in sorted(policies, key=lambda policy: (policy != usual_policy, policy)):
        comparison = compare(suite, policy, reference, resamples, notes)
        blocks.append(f"### With {plain(policy)} evaluation")
        blocks.append(tables.aggregates_table(comparison))
        blocks.append(tables.returns_table(comparison))
        if suite.name == "Craftax" and policy == usual_policy:
            blocks.append(tables.paper_table(comparison))
        if comparison.improvements:
            blocks.append(tables.improvement_table(comparison))
        stem = suite_stem if policy == usual_policy else file_stem(f"{suite_stem}_{policy}", stems)
        blocks += [plot._replace(name=f"{stem}_{plot.name}") for plot in list_plots(comparison, resamples)]

    if timings := [timing for task in suite.scales if (timing := time_task(suite, task))]:
        timed = [method for method in suite.methods if any(method in timing.seconds for timing in timings)]
        blocks.append("### Training time")
        blocks.append(tables.timing_table(timings, timed))
        blocks.append(Plot(name=f"{suite_stem}_training_time", draw=partial(draw_timings, timings, timed)))
    return [*blocks, "### Methods", tables.settings_table(suite)]


def build_page(suites: list[Suite], reference: str | None, resamples: int, notes: list[str]) -> list[Block]:
    """What the comparisons leave out is added to `notes`, and all of those head the page."""
    stems: set[str] = set()
    sections = [block for suite in suites for block in describe_suite(suite, reference, resamples, stems, notes)]
    gaps = ["## Left out or missing", "\n".join(f"- {plain(note)}" for note in notes)] if notes else []
    return [TITLE, *gaps, *sections]


def choose_figures(page: list[Block], patterns: tuple[str, ...]) -> list[Block]:
    names = [block.name for block in page if isinstance(block, Plot)]
    chosen = set()
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if names and not matches:
            sys.exit("\n  ".join([f"--figures {pattern!r} matches none of these:", *names]))
        chosen.update(matches)
    return [block for block in page if isinstance(block, str) or block.name in chosen]


def remove_earlier_figures(folder: Path) -> None:
    """Those that the folder's page shows, and so none of a user's own files."""
    path = folder / "report.md"
    earlier = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    if earlier.startswith(TITLE):
        for name in re.findall(r"^!\[.*\]\(([\w+-]+)\.png\)$", earlier, flags=re.MULTILINE):
            (folder / f"{name}.png").unlink(missing_ok=True)
            (folder / f"{name}.pdf").unlink(missing_ok=True)


def to_markdown(block: Block) -> str:
    if isinstance(block, str):
        return block
    return f"![{plain(block.name)}]({block.name}.png)\n\n[{plain(block.name)}.pdf]({block.name}.pdf)"


def write_page(folder: Path, page: list[Block], width: float) -> None:
    remove_earlier_figures(folder)
    (folder / "report.md").write_text("\n\n".join(map(to_markdown, page)) + "\n", encoding="utf-8")
    plots = [block for block in page if isinstance(block, Plot)]
    with matplotlib.style.context(STYLE, after_reset=True):
        for plot in tqdm(plots, "drawing", leave=False, disable=None):
            figure = plot.draw(width)
            ConstrainedLayoutEngine().execute(figure)  # once for both files, as it takes as long as the drawing
            figure.set_layout_engine(None)
            figure.savefig(folder / f"{plot.name}.png")
            figure.savefig(folder / f"{plot.name}.pdf", metadata={"CreationDate": None})  # the same bytes each time
