"""Rows of results as text, Markdown, CSV and LaTeX. Users' text stays text in each."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from burgers_rl.base.settings import pick
from burgers_rl.experiment.logs import to_csv
from burgers_rl.reports.score import Score

Rows = Sequence[Mapping[str, Any]]

_ESCAPES = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
_LATEX = str.maketrans(_ESCAPES)


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")
    if isinstance(value, int):
        return f"{value:,}"
    return "".join(char if char.isprintable() else "?" for char in str(value))


def is_text(rows: Rows, key: str) -> bool:
    return any(isinstance(row[key], str) for row in rows)


def _aligned(rows: Rows) -> list[list[str]]:
    columns = []
    for key in rows[0]:
        cells = [key, *(cell(row[key]) for row in rows)]
        align = str.ljust if is_text(rows, key) else str.rjust
        columns.append([align(text, max(map(len, cells))) for text in cells])
    return [list(line) for line in zip(*columns, strict=True)]


def as_text(rows: Rows) -> str:
    return "\n".join("  ".join(line).rstrip() for line in _aligned(rows))


def as_markdown(rows: Rows) -> str:
    head, *body = ([text.strip().replace("|", r"\|") for text in line] for line in _aligned(rows))
    rule = ["---" if is_text(rows, key) else "---:" for key in rows[0]]
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, rule, *body))


def as_csv(rows: Rows) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""

    def inert(value: Any) -> Any:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + value if formula else value

    return to_csv([{key: inert(value) for key, value in row.items()} for row in rows])


def _typeset(key: str, value: Any) -> str:
    """Numbers and intervals get real minus signs and powers, and no comma but an interval's."""
    if value is None:
        return "--"
    if isinstance(value, str) and not key.startswith("95%"):
        return cell(value).translate(_LATEX)
    text = re.sub(r",(?=\d)", r"\\,", cell(value)).replace(", ", r",\ ")
    return "$" + re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", text) + "$"


def as_latex(rows: Rows, notes: Sequence[str] = ()) -> str:
    """For a `table` environment. Long text wraps, and a table that is still too wide shrinks."""
    head = " & ".join(key.translate(_LATEX) for key in rows[0]) + r" \\"
    body = [" & ".join(_typeset(*item) for item in row.items()) + r" \\" for row in rows]
    prose = [key for key in rows[0] if not key.startswith("95%")]
    long = [key for key in prose if max(len(cell(row[key])) for row in rows) > 22]
    wrapped = (
        rf">{{\raggedright\arraybackslash}}p{{{0.25 + 0.05 * (len(long) == 1):.2f}\linewidth}}"
    )
    layout = "".join(wrapped if k in long else "l" if is_text(rows, k) else "r" for k in rows[0])
    lines = [r"% needs \usepackage{array,booktabs,graphicx}", r"\smallskip{\centering\small"]
    lines += [r"\setlength{\tabcolsep}{4pt}\sbox0{%"]
    lines += [rf"\begin{{tabular}}{{@{{}}{layout}@{{}}}}", r"\toprule", head, r"\midrule", *body]
    lines += [r"\bottomrule", r"\end{tabular}}%"]
    lines += [r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi\par}"]
    foot = " ".join(cell(note).translate(_LATEX).rstrip(".") + "." for note in notes)
    return "\n".join([*lines, *[rf"\smallskip{{\footnotesize {foot}\par}}"] * bool(foot), ""])


def bracketed(rows: Rows) -> list[dict[str, Any]]:
    """With each pair of `low` and `high` columns as one, and without columns that are empty."""
    joined = []
    for row in rows:
        new = {}
        for key, value in row.items():
            if key.startswith("low"):
                ends = f"[{cell(value)}, {cell(row['high' + key[3:]])}]"
                new["95%" + key[3:]] = None if value is None else ends
            elif not key.startswith("high"):
                new[key] = value
        joined.append(new)
    used = [key for key in joined[0] if any(row[key] is not None for row in joined)]
    return [pick(row, used) for row in joined]


def caption(score: Score) -> list[str]:
    """The sentences that go with a table of scores like this one."""
    lines = [f"{name.capitalize()}: {text}" for name, text in score.scope.items()]
    return lines + [f"No cost ratio: {score.no_ratio}"] * bool(score.no_ratio)


def describe_wrappers(scores: Sequence[Score]) -> list[str]:
    """A sentence per wrapped model. A wrapper may change the problem, as an action delay does."""
    caveat = "; its cost ratio divides by the best-known costs of the task without wrappers"
    return [
        f"{score.target} ran behind {', '.join(score.wrappers)}"
        + caveat * (score.cost_ratio is not None)
        for score in scores
        if score.wrappers
    ]


def refined_column(score: Score, cost: float | None) -> dict[str, float | None]:
    return {f"cost (refine {score.refine})": cost} if score.refine else {}


def summary(scores: Sequence[Score]) -> str:
    """The table that `evaluate` prints."""
    rows = []
    for score in scores:
        values = score.to_dict()
        row = {key: values[key] for key in ("target", "cases", "cost")}
        row |= refined_column(score, values.get("refined_cost"))
        row |= {key: values[key] for key in ("cost_ratio", "forces", "final_mse")}
        row |= pick(values, ["unsafe_points", "unsafe_frames", "unsafe_cases"])
        row |= {"ms/case": 1e3 * values["seconds_per_case"], "finished": score.status}
        rows.append(row | {"": "; ".join(score.notes)})
    # Scores from several calls may have several captions.
    lines = [line for score in scores for line in caption(score)] + describe_wrappers(scores)
    notes = dict.fromkeys(map(cell, lines))
    return "\n".join([as_text(rows), *notes])
