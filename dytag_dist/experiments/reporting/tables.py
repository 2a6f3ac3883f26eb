"""A table of plain text, and its forms. Whatever a cell holds stays text in each of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import call

_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)")
_HTML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ these would be its options
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "–": r"\textendash{}",
    }
    | {
        letter: f"$\\{name}$"
        for letter, name in zip("αβγλ", ("alpha", "beta", "gamma", "lambda"), strict=True)
    }
)


class Strong(str):
    """A cell that is set in bold."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    groups: list[str] | None = None  # a line above the header; equal neighbours are joined
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1  # the rest hold numbers

    @property
    def spans(self) -> list[tuple[str, int]]:
        return [(name, len(list(same))) for name, same in groupby(self.groups or [])]


def aligned(lines: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """For a terminal. The columns after `text_columns` are set to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    justify = [str.ljust if n < text_columns else str.rjust for n in range(len(widths))]
    return ["  ".join(map(call, justify, line, widths)).rstrip() for line in lines]


def as_text(table: Table) -> str:
    lines = aligned(
        [*([table.groups] if table.groups else []), table.header, *table.rows], table.text_columns
    )
    return "\n".join([table.title, "", *lines, *([""] if table.notes else []), *table.notes])


def as_markdown(table: Table) -> str:
    groups = table.groups or [""] * len(table.header)
    header = [", ".join(filter(None, names)) for names in zip(groups, table.header, strict=True)]
    rule = ["---" if n < table.text_columns else "---:" for n in range(len(header))]
    lines = [map(_markdown, header), rule, *(map(_markdown, row) for row in table.rows)]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([f"## {_markdown(table.title)}", body, *map(_markdown, table.notes)]) + "\n"


def as_latex(table: Table) -> str:
    """Needs the booktabs package."""
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    spans = " & ".join(rf"\multicolumn{{{count}}}{{c}}{{{_latex(name)}}}" for name, count in table.spans)
    header, *rows = (" & ".join(map(_latex, line)) + r" \\" for line in (table.header, *table.rows))
    caption = _latex(" ".join([f"{table.title}.", *table.notes]))
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    lines += [r"\toprule", *([spans + r" \\"] if spans else []), header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])


def _markdown(cell: str) -> str:
    text = _MARKDOWN.sub(r"\\\g<0>", _one_line(cell).translate(_HTML))
    return f"**{text}**" if isinstance(cell, Strong) else text


def _latex(cell: str) -> str:
    text = re.sub(r"([-',])(?=\1)", r"\1{}", _one_line(cell).translate(_LATEX))  # -- would become a dash
    return rf"\textbf{{{text}}}" if isinstance(cell, Strong) else text


def _one_line(cell: str) -> str:
    return " ".join(cell.split())
