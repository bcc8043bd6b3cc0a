"""Tables as Markdown, LaTeX and terminal text. Whatever a cell holds stays text."""

import re
import unicodedata
from collections.abc import Sequence

from tabulate import tabulate

from rankpool.studies.report.numbers import MINUS
from rankpool.studies.report.tables import Table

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
    MINUS: "$-$",
}
_LATEX_HEAD = r"""% Needs booktabs. With graphicx too, a table that is wider than the text shrinks.
\providecommand{\fittable}[1]{\sbox0{#1}\makebox[\linewidth]{\ifdim\wd0>\linewidth
  \ifdefined\resizebox\resizebox{\linewidth}{!}{#1}\else#1\fi\else#1\fi}}
"""
# What pdfLaTeX can set with no package, besides ASCII.
_LETTERS = "ßæÆøØœŒłŁ°"
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_GREEK = re.compile(r"GREEK SMALL LETTER (?!OMICRON)([A-Z]+)")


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
    def line(cells: Sequence[str]) -> str:
        return "    " + " & ".join(map(latex_text, cells)) + r" \\"

    lines = [_LATEX_HEAD]
    for table in tables:
        columns = "".join("r" if numeric else "l" for numeric in table.is_numeric)
        lines += [
            r"\begin{table}[htbp]",
            r"  \centering",
            rf"  \caption{{{latex_text(table.caption)}}}",
            r"  \medskip\footnotesize\setlength{\tabcolsep}{5pt}",
            rf"  \fittable{{\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
            *(r"    \toprule", line(table.header), r"    \midrule"),
            *map(line, table.rows),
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
        header, *rows = ([*map(markdown_text, row)] for row in [table.header, *table.rows])
        rule = ["---:" if numeric else "---" for numeric in table.is_numeric]
        lines += [markdown_text(table.caption), "", line(header), line(rule), *map(line, rows), ""]
    return "\n".join(lines)


def as_text(table: Table) -> str:
    rows, sides = [[*map(_one_line, row)] for row in table.rows], ("left", "right")
    align = [sides[numeric] for numeric in table.is_numeric]
    return tabulate(rows, table.header, "plain", disable_numparse=True, colalign=align)
