"""The comparison report: one self-contained HTML page, with its table and figures as files."""

import base64
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from html import escape
from itertools import combinations, cycle

import numpy as np
from matplotlib.figure import Figure

from burgers_rl import drawing
from burgers_rl.base.errors import unknown
from burgers_rl.base.settings import pick
from burgers_rl.drawing.scene import costing
from burgers_rl.drawing.style import COLOURS, styled
from burgers_rl.reports import folder, plots, tables
from burgers_rl.reports.groups import Group, grouped
from burgers_rl.reports.score import Score

PICTURED = 6  # targets in the space-time pictures and the GIF
PAIRED = 12  # targets that are compared in pairs
PLOTTED = 24  # targets in the learning curves and the scatter plots
Episodes = Callable[[Score, np.ndarray], list[drawing.Track]]  # a target on some of its cases
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 1400px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em } p { max-width: 75ch }
img { max-width: 100%; display: block; margin: 1em 0 }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-size: 13px }
th, td { padding: .35em .5em; text-align: right; border-bottom: 1px solid #ddd }
th { border-bottom: 2px solid #333; vertical-align: bottom }
td { font-variant-numeric: tabular-nums; white-space: nowrap } .text { text-align: left }
td.text:first-child, td.text:last-child { white-space: normal }
"""
METHOD = """The cost ratio is mean cost over mean best-known cost. Finished runs that differ only
in seed share a row, which gives their interquartile mean and the worst excess of any. Intervals
are for the cost ratio, or without one for the cost. That over cases says what these same policies
would score on further cases; that over seeds, what further seeds would score on these same cases.
A case's excess is its cost minus its own best cost, over the mean best cost. Never rank by
<code>forces</code>: doing nothing wins it."""
CURVES = """A line is the mean over seeds on the validation cases, and its band their range.
Both end with the shortest run; longer ones continue as thin lines. A dashed level is another
target's score on the table's cases; a triangle in the legend marks one that lies off the scale."""
PAIRS = """Each difference is the target's score minus the other's, on the same cases, so a
negative one favours the target. The last column is the share of the cases on which it is the
cheaper. The intervals are not widened for the number of pairs."""
COLUMNS = (
    "target", "cost", "cost (refine)", "cost ratio", "95% over cases", "seeds", "95% over seeds",
    "median excess", "p95 excess", "worst excess", "forces", "final MSE", "unsafe points",
    "unsafe frames", "unsafe cases", "training (s)", "finished", "ms per case", "may use",
)  # fmt: skip


def check_columns(columns: Sequence[str]) -> None:
    if strange := [name for name in columns if name not in COLUMNS]:
        raise unknown("column", strange[0], COLUMNS)


def _latex(rows: tables.Rows, notes: list[str], columns: Sequence[str]) -> str:
    """By default a few columns. Whether the runs finished is said in any case."""
    present = {re.sub(r" \d+\)", ")", key): key for key in rows[0]}  # "cost (refine 8)"
    notes = [note.partition("; --solve")[0] for note in notes]  # advice has no place in print
    if missing := [name for name in columns if name not in present]:
        notes.append(f"No target has a value for: {', '.join(missing)}")
    chosen = ["target", *(columns or [*COLUMNS[1:7], "unsafe cases"])]
    if any(name.startswith("95%") for name in pick(present, chosen)):
        notes.append(f"Intervals are for the {'cost ratio' if 'cost ratio' in present else 'cost'}")
    if any((row.get("seeds") or 0) > 3 for row in rows):
        notes.append("A row is the interquartile mean of its seeds")
    if any(row.get("finished") not in (None, "yes") for row in rows):
        chosen.append("finished")
    elif "finished" in present:
        notes.append("All runs finished")
    return tables.as_latex([pick(row, pick(present, chosen).values()) for row in rows], notes)


def _image(content: bytes, kind: str, description: str) -> str:
    data = base64.b64encode(content).decode()
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{data}">'


def _figure(figure: Figure, name: str, contents: dict[str, bytes]) -> str:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    figure.set_layout_engine("none")  # the layout is settled; finding it again doubles the time
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    contents |= {f"{name}.png": png.getvalue(), f"{name}.pdf": pdf.getvalue()}
    return _image(png.getvalue(), "png", name.replace("_", " "))


def _table(rows: tables.Rows) -> str:
    def line(tag: str, texts: dict[str, str]) -> str:
        kinds = {key: ' class="text"' * tables.is_text(rows, key) for key in texts}
        return "".join(f"<{tag}{kinds[k]}>{escape(text)}</{tag}>" for k, text in texts.items())

    lines = [line("th", {key: key for key in rows[0]})]
    lines += [line("td", {key: tables.cell(value) for key, value in row.items()}) for row in rows]
    return f'<div class="scroll"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def _case_pictures(
    groups: list[Group], episodes: Episodes, contents: dict[str, bytes]
) -> list[str]:
    """The cases are ranked by the excess of the first target, and where that ties, by its cost."""
    lead, shown = groups[0], groups[:PICTURED]
    cases, costs = lead.typical.cases, lead.typical.per_case["cost"]
    order = np.lexsort([costs, costs - plots.yardstick(groups)[0]])
    picks = order[[0, len(order) // 2, -1]]
    columns = [
        [
            replace(track, title=costing(group.name, group.typical.per_case["cost"][case]))
            for case, track in zip(picks, episodes(group.typical, picks), strict=True)
        ]
        for group in shown
    ]
    parts = ["<h2>State, error and force in space and time</h2>"]
    some = f" Only the first {PICTURED} rows are shown." * (len(groups) > PICTURED)
    parts.append(f"<p>A row with several seeds is shown by its median one.{some}</p>")
    for k, label in enumerate(("best", "median", "worst")):
        title = f"{label} case of {lead.name} (case {cases.numbers[picks[k]]})"
        figure = plots.space_time([column[k] for column in columns], cases[int(picks[k])], title)
        parts.append(_figure(figure, f"space_time_{label}", contents))
    tracks = [column[1] for column in columns]
    gif = drawing.gif_bytes(drawing.Stage(drawing.Scene(cases[int(picks[1])], tracks)))
    contents["side_by_side.gif"] = gif
    return [*parts, "<h2>The median case, side by side</h2>", _image(gif, "gif", "animation")]


def build_report(
    scores: Sequence[Score],
    episodes: Episodes,
    remarks: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> dict[str, bytes]:
    """The report's files, by name. `columns` are those of the LaTeX table."""
    groups, notes = grouped(scores), [*tables.caption(scores[0]), *remarks]
    rows = [group.row() for group in groups]
    contents = {
        "table.csv": tables.as_csv([row | scores[0].scope for row in rows]).encode(),
        "table.tex": _latex(tables.bracketed(rows), notes, columns).encode(),
    }
    parts = ["<h1>Steering Burgers' equation: a comparison</h1>"]
    parts += [f"<p>{escape(text)}</p>" for text in notes]
    parts += [_table(tables.bracketed(rows)), f"<p>{METHOD}</p>"]
    if len(groups) > PLOTTED:
        groups = groups[:PLOTTED]
        parts.append(f"<p>The figures show only the first {PLOTTED} rows.</p>")
    if pairs := [one.against(other) for one, other in combinations(groups[:PAIRED], 2)]:
        contents["pairs.csv"] = tables.as_csv([row | scores[0].scope for row in pairs]).encode()
        leading = tables.bracketed(pairs[: min(len(groups), PAIRED) - 1])
        parts += [
            "<h2>The first target against the others</h2>",
            _table([row | {"cheaper on": f"{row['cheaper on']:.0%}"} for row in leading]),
            f"<p>{PAIRS}</p>",
        ]
    colours = dict(zip((group.name for group in groups), cycle(COLOURS), strict=False))
    logs = {g.name: [s.training.rows for s in g.scores if s.training] for g in groups}
    with styled():
        if runs := {name: seeds for name, seeds in logs.items() if seeds and all(seeds)}:
            levels = {group.name: group.typical for group in groups if group.name not in runs}
            figure = plots.learning_curves(runs, colours, levels)
            parts += ["<h2>Learning curves</h2>", f"<p>{CURVES}</p>"]
            parts.append(_figure(figure, "learning_curves", contents))
        errors = _figure(plots.error_in_time(groups, colours), "error_in_time", contents)
        parts += ["<h2>The error through the episode</h2>", errors]
        if len(scores) > 1 or scores[0].best_cost is not None:  # or it would meet only itself
            scatter = _figure(plots.per_case(groups, colours), "per_case", contents)
            parts += ["<h2>Each case's cost</h2>", scatter]
        parts += _case_pictures(groups, episodes, contents)
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"{folder.TITLE}<style>{STYLE}</style>"
    )
    return contents | {folder.PAGE: "\n".join([head, *parts, "</html>"]).encode()}
