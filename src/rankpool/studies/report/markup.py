"""Tables as Markdown, LaTeX and terminal text. Whatever a cell holds stays text."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from rankpool.files import write_text
from rankpool.studies.report.numbers import MINUS

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{EN DASH}": r"\textendash{}",
    "\N{EM DASH}": r"\textemdash{}",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    MINUS: "$-$",
}
_LATEX_HEAD = r"""% Needs booktabs. With graphicx too, a table that is wider than the text shrinks.
\providecommand{\fittable}[1]{\sbox0{#1}\makebox[\linewidth]{\ifdim\wd0>\linewidth
  \ifdefined\resizebox\resizebox{\linewidth}{!}{#1}\else#1\fi\else#1\fi}}
"""
_MOST_FLOATS = 16  # in a row: LaTeX stops if it has to hold back a few dozen
# What pdfLaTeX can set with no package, besides ASCII.
_LETTERS = "ßæÆøØœŒłŁ°"
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_GREEK = re.compile(r"GREEK SMALL LETTER (?!OMICRON)([A-Z]+)")


class Strong(str):
    """A cell that is set in bold."""


@dataclass
class Table:
    """Cells of plain text. A column with no content is left out.

    Attributes:
        words: The names of the columns that are aligned left.
        wraps: Whether the last column holds sentences, which need several lines.
    """

    caption: str
    header: list[str]
    rows: list[list[str]]
    words: Collection[str] = ("Experiment", "Arm", "Verdict", "Layer", "Status", "Error", "Chosen")
    wraps: bool = False

    def __post_init__(self) -> None:
        used = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        self.header = [self.header[i] for i in used]
        self.rows = [[row[i] for i in used] for row in self.rows]

    @property
    def is_numeric(self) -> list[bool]:
        return [name not in self.words for name in self.header]


def write_tables(stem: Path, tables: Sequence[Table]) -> None:
    write_text(stem.with_suffix(".md"), as_markdown(tables))
    write_text(stem.with_suffix(".tex"), as_latex(tables))


def _marked(cells: Sequence[str], escape: Callable[[str], str], bold: str) -> list[str]:
    return [bold % escape(cell) if isinstance(cell, Strong) else escape(cell) for cell in cells]


def _one_line(text: str) -> str:
    return "".join(" " if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in text)


def latex_text(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", _one_line(text))))
    # Repeated hyphens would become a dash, and [ or * would extend the line break before them.
    return re.sub(r"(?<=-)(?=-)|^(?=\s*[\[*])", "{}", escaped)


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    if character.isascii() or character in _LETTERS:
        return character
    if character < "\u0180" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", character)):
        return character
    if "\u03b1" <= character <= "\u03c9" and (
        name := _GREEK.fullmatch(unicodedata.name(character))
    ):
        return f"$\\{name[1].lower().replace('lamda', 'lambda')}$"
    # XeLaTeX and LuaLaTeX take any character. pdfLaTeX would stop, so it gets the code point.
    return rf"\ifdefined\Umathcode {character}\else(U+{ord(character):04X})\fi{{}}"


def as_latex(tables: Sequence[Table]) -> str:
    def line(cells: Sequence[str], wraps: bool = False) -> str:
        marked = _marked(cells, latex_text, r"\textbf{%s}")
        if wraps:
            marked[-1] = rf"\parbox[t]{{0.72\linewidth}}{{\raggedright {marked[-1]}\strut}}"
        return "    " + " & ".join(marked) + r" \\"

    lines = [_LATEX_HEAD]
    for index, table in enumerate(tables):
        if index and index % _MOST_FLOATS == 0:
            lines.append(r"\clearpage")
        columns = "".join("r" if numeric else "l" for numeric in table.is_numeric)
        lines += [
            r"\begin{table}[htbp]",
            r"  \centering",
            rf"  \caption{{{latex_text(table.caption)}}}",
            r"  \medskip\footnotesize\setlength{\tabcolsep}{5pt}",
            rf"  \fittable{{\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
            *(r"    \toprule", line(table.header), r"    \midrule"),
            *(line(row, table.wraps) for row in table.rows),
            *(r"    \bottomrule", r"  \end{tabular}}", r"\end{table}", ""),
        ]
    return "\n".join(lines)


def markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and a bracket is a link only before ( or [.
    special = r"[\\`*|<&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])"
    return re.sub(special, r"\\\g<0>", _one_line(text))


def as_markdown(tables: Sequence[Table]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = []
    for table in tables:
        header, *rows = (
            _marked(row, markdown_text, "**%s**") for row in [table.header, *table.rows]
        )
        rule = ["---:" if numeric else "---" for numeric in table.is_numeric]
        lines += [markdown_text(table.caption), "", line(header), line(rule), *map(line, rows), ""]
    return "\n".join(lines)


def as_text(table: Table) -> str:
    rows, sides = [[*map(_one_line, row)] for row in table.rows], ("left", "right")
    align = [sides[numeric] for numeric in table.is_numeric]
    return tabulate(rows, table.header, "plain", disable_numparse=True, colalign=align)
