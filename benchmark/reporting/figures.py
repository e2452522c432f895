"""Draws. A figure has the width at which it is meant to be printed, and grows downwards to fit its text."""

import math
import textwrap
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.typing import LineStyleType

from reporting.estimates import Band, Estimate

FONT_POINTS = 8
STYLE = {
    "font.size": FONT_POINTS,
    "axes.titlesize": FONT_POINTS + 1,
    "axes.titley": 1.0,  # a fixed place is much faster to lay out
    "figure.titlesize": FONT_POINTS,
    "figure.labelsize": FONT_POINTS,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 5),
    "grid.color": "0.9",
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "savefig.dpi": 150,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,  # a $ in a name is a dollar sign
}
COLOURS = [*TABLEAU_COLORS, *"black navy goldenrod lightgreen orchid teal maroon skyblue salmon darkolivegreen".split()]
DASHES: list[LineStyleType] = ["-", "--", ":", "-."]  # for when the colours run out
MARKERS = "os^Dv"
LONG_TICK = 2000  # an axis that goes past this has 2k for 2000, or its ticks would touch

# Sizes in inches
LINE_HEIGHT = 0.15  # of text
ROW_GAP = 0.05  # between two methods in a figure of intervals
DOT_SPREAD = 0.06  # above and below a row, so that seeds with equal returns all show
LEGEND_KEY_WIDTH = 0.45  # a legend's sample line, with its gaps
PANEL_MARGIN = 0.55  # above and below a panel, for its title and ticks
CURVE_PANEL_HEIGHT = 1.35
MIN_CURVE_PANEL_WIDTH = 1.55
MIN_INTERVAL_PANEL_WIDTH = 1.1
NAME_SHARE = 0.42  # of a figure's width, at most, for the names beside the intervals


class Entry(NamedTuple):
    """A method as a figure shows it."""

    name: str
    style: int

    @property
    def colour(self) -> str:
        return COLOURS[self.style % len(COLOURS)]

    @property
    def dash(self) -> LineStyleType:
        return DASHES[self.style // len(COLOURS) % len(DASHES)]


class Interval(NamedTuple):
    estimate: Estimate
    seeds: tuple[float, ...] = ()  # drawn as dots


class SweepPoint(NamedTuple):
    m: float
    entry: Entry
    estimates: dict[str, Estimate]
    failures: str


def text_width(text: str) -> float:
    font = FontProperties(size=FONT_POINTS)
    points = max(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in text.split("\n"))
    return points / 72


def wrap(text: str, inches: float) -> str:
    wrapped = text
    characters = len(text)
    while characters > 1 and (width := text_width(wrapped)) > inches:
        characters = max(1, min(characters - 1, int(characters * inches / width)))
        wrapped = textwrap.fill(text, characters, break_on_hyphens=" " not in text)
    return wrapped


def text_height(text: str) -> float:
    return LINE_HEIGHT * (text.count("\n") + 1)


def add_height(figure: Figure, inches: float) -> None:
    figure.set_figheight(figure.get_figheight() + inches)


def grid_shape(panels: int, width: float, min_width: float) -> tuple[int, int]:
    """As few rows as fit, filled evenly."""
    most_columns = max(1, int(width / min_width))
    rows = math.ceil(panels / most_columns)
    return rows, math.ceil(panels / rows)


def make_panels(
    titles: list[str], note: str, width: float, left: float, min_width: float, height: float, sharey: bool
) -> tuple[Figure, list[Axes]]:
    """A grid with a panel for each title, under a note that says what is drawn. `left` is kept free for labels."""
    rows, columns = grid_shape(len(titles), width - left, min_width)
    titles = [wrap(title, 0.8 * (width - left) / columns) for title in titles]  # titles have a larger font, and gaps
    note = wrap(note, 0.95 * width)
    row_height = height + PANEL_MARGIN + max(map(text_height, titles)) - LINE_HEIGHT
    figure = Figure(figsize=(width, rows * row_height + text_height(note)), layout="constrained")
    figure.suptitle(note, color="0.35")
    panels = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat)
    for unused in panels[len(titles) :]:
        unused.remove()
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(title)
        axes.xaxis.set_major_locator(MaxNLocator(nbins="auto", steps=[1, 2, 5, 10], min_n_ticks=2))
    return figure, panels[: len(titles)]


def make_line_panels(
    titles: list[str], note: str, xlabel: str, ylabel: str, width: float, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    height = CURVE_PANEL_HEIGHT * (1.5 if len(titles) == 1 else 1)
    figure, panels = make_panels(
        titles, note, width, left=LINE_HEIGHT, min_width=MIN_CURVE_PANEL_WIDTH, height=height, sharey=sharey
    )
    _, columns = grid_shape(len(titles), width - LINE_HEIGHT, MIN_CURVE_PANEL_WIDTH)
    for axes in panels[::columns]:
        axes.set_ylabel(wrap(ylabel, height))
    for axes in panels[-columns:]:
        axes.set_xlabel(xlabel)
    for axes in panels:
        axes.grid()
    return figure, panels


def add_legend(figure: Figure, keys: list[tuple[str, Artist]]) -> None:
    """Below the panels, in as many columns as fit."""
    width = figure.get_figwidth()
    names = [wrap(name, width - 2 * LEGEND_KEY_WIDTH) for name, _ in keys]
    widths = [text_width(name) + LEGEND_KEY_WIDTH for name in names]

    def fits(columns: int) -> bool:
        return sum(column.max() for column in np.array_split(widths, columns)) <= width

    columns = max(filter(fits, range(1, len(names) + 1)), default=1)
    legend = figure.legend([key for _, key in keys], names, loc="outside lower center", ncols=columns)
    add_height(figure, legend.get_window_extent().height / figure.dpi + LINE_HEIGHT)


def line_key(entry: Entry) -> tuple[str, Artist]:
    return entry.name, Line2D([], [], color=entry.colour, linestyle=entry.dash, linewidth=2)


def plot_intervals(
    panels: dict[str, dict[Entry, Interval]],
    entries: list[Entry],
    xlabel: str,
    note: str,
    width: float,
    unit: Literal["score", "probability", "time"] = "score",
) -> Figure:
    """A row for each method: a tick at its estimate, a bar over its interval, and a dot for each seed."""
    names = [wrap(entry.name, NAME_SHARE * width) for entry in entries]
    heights = np.array([text_height(name) + ROW_GAP for name in names])
    centres = dict(zip(entries, heights.cumsum() - heights / 2, strict=True))
    figure, all_axes = make_panels(
        list(panels),
        note,
        width,
        left=max(map(text_width, names)),
        min_width=MIN_INTERVAL_PANEL_WIDTH,
        height=heights.sum(),
        sharey=True,
    )
    xlabel = wrap(xlabel, 0.95 * width)
    figure.supxlabel(xlabel)
    add_height(figure, text_height(xlabel))
    for axes, intervals in zip(all_axes, panels.values(), strict=True):
        y = np.array([centres[entry] for entry in intervals])
        colours = [entry.colour for entry in intervals]
        value, low, high = np.reshape([interval.estimate for interval in intervals.values()], (-1, 3)).T
        axes.hlines(y, low, high, colors=colours, linewidth=8, alpha=0.35)
        axes.scatter(value, y, s=110, c=colours, marker="|", linewidths=2, zorder=3)
        dots_x: list[float] = []
        dots_y: list[float] = []
        for entry, interval in intervals.items():
            dots_x += interval.seeds
            dots_y += list(centres[entry] + DOT_SPREAD * np.linspace(-1, 1, len(interval.seeds) + 2)[1:-1])
        axes.scatter(dots_x, dots_y, s=6, c="0.15", alpha=0.7, linewidths=0, zorder=4)
        if unit == "time":
            axes.set_xlim(0, 1.05 * axes.get_xlim()[1])  # from 0, so that a small difference looks small
        if unit == "probability":
            axes.axvline(0.5, color="0.4", linewidth=0.8, linestyle="--")
            axes.set_xlim(-0.03, 1.03)  # so that a tick at 0 or 1 is whole
        if max(map(abs, axes.get_xlim())) > LONG_TICK:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(axis="x")
        axes.tick_params(axis="y", length=0)
    all_axes[0].set_yticks(list(centres.values()), names)
    all_axes[0].set_ylim(heights.sum(), 0)
    return figure


def plot_bands(
    panels: dict[str, dict[Entry, Band]], entries: list[Entry], xlabel: str, ylabel: str, note: str, width: float
) -> Figure:
    """A line in a band for each method."""
    figure, all_axes = make_line_panels(list(panels), note, xlabel, ylabel, width)
    for axes, bands in zip(all_axes, panels.values(), strict=True):
        alpha = min(0.2, 0.8 / len(bands))  # so that many bands do not hide the lines
        for entry, band in bands.items():
            axes.plot(band.x, band.value, color=entry.colour, linestyle=entry.dash)
            axes.fill_between(band.x, band.low, band.high, color=entry.colour, alpha=alpha, linewidth=0)
        if xlabel == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.set_xlim(left=0)
    add_legend(figure, [line_key(entry) for entry in entries])
    return figure


def plot_effect_of_m(
    sweeps: dict[str, list[SweepPoint]],
    baselines: dict[Entry, dict[str, Estimate]],
    ylabel: str,
    note: str,
    width: float,
) -> Figure:
    """A panel for each statistic, with a line through each sweep and a level line for each baseline."""
    statistics = list(next(iter(sweeps.values()))[0].estimates)
    figure, all_axes = make_line_panels(statistics, note, "m", ylabel, width, sharey=True)
    markers = {name: MARKERS[i % len(MARKERS)] for i, name in enumerate(sweeps)}
    for axes, statistic in zip(all_axes, statistics, strict=True):
        for entry, estimates in baselines.items():
            axes.axhline(estimates[statistic].value, color=entry.colour, linestyle=entry.dash, linewidth=1)
        for name, points in sweeps.items():
            m = [point.m for point in points]
            colours = [point.entry.colour for point in points]
            value, low, high = np.transpose([point.estimates[statistic] for point in points])
            axes.plot(m, value, color="0.3")
            axes.vlines(m, low, high, colors=colours)
            axes.scatter(m, value, s=18, c=colours, marker=markers[name], edgecolors="0.3", linewidths=0.5, zorder=3)

    keys: list[tuple[str, Artist]] = []
    for name, points in sweeps.items():
        failures = "; ".join(f"m={point.m}: {point.failures}" for point in points if point.failures)
        key = Line2D([], [], color="0.3", marker=markers[name], markersize=4)
        keys.append((f"{name} ({failures})" if failures else name, key))
    add_legend(figure, keys + [line_key(entry) for entry in baselines])
    return figure
