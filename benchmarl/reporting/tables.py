"""Format tables as CSV and LaTeX, escaping the user's names so that they stay plain text."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from benchmarl.reporting.estimators import Estimate

# pdfLaTeX fails on Greek letters, which are common in names such as Q(λ). Unicode spells that
# letter "lamda".
_GREEK = {
    letter: (str.lower if letter.islower() else str.title)(
        unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    )
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
}
# LaTeX's default font encoding stops with an error at these.
_NEED_T1 = {
    **{letter: f"k {unicodedata.normalize('NFD', letter)[0]}" for letter in "ąĄęĘįĮųŲǫǪ"},
    **dict(zip("ðÐþÞđĐŋŊ", ["dh", "DH", "th", "TH", "dj", "DJ", "ng", "NG"], strict=True)),
    "«": "guillemotleft",
    "»": "guillemotright",
    "„": "quotedblbase",
}
_MATH_SYMBOLS = {
    **{"±": "pm", "↑": "uparrow", "↓": "downarrow", "≤": "leq", "≥": "geq", "≠": "neq"},
    **{"≈": "approx", "∞": "infty", "∈": "in", "∇": "nabla", "∂": "partial", "↔": "leftrightarrow"},
}
_LATEX_ESCAPES = {
    **{letter: rf"\ensuremath{{\{name}}}" for letter, name in _GREEK.items()},
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*`!?"},  # These start arguments or ligatures.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    **{symbol: rf"\ensuremath{{\{name}}}" for symbol, name in _MATH_SYMBOLS.items()},
    "†": r"\ensuremath{^\dagger}",
    "‡": r"\ensuremath{^\ddagger}",
    **{
        letter: rf"{{\fontencoding{{T1}}\selectfont\{command}}}"
        for letter, command in _NEED_T1.items()
    },
}


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV text in which floats keep all their digits, and non-finite ones are empty."""

    def format_cell(value: object) -> object:
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else ""
        # Without the quote, a spreadsheet would run such a name as a formula.
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(format_cell, row) for row in rows)
    return text.getvalue()


def escape_latex(text: str) -> str:
    """Return LaTeX that prints a text as it is, on one line."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    text = "".join(letter for letter in text if unicodedata.category(letter) != "Cc")
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX_ESCAPES)))


def format_latex_file(comments: Iterable[str], body: str) -> str:
    """Return a file to `\\input`, with each comment on one line.

    pdfLaTeX stops at a letter that no package has set up. Such a letter prints its code instead.
    """
    lines = [f"% {' '.join(comment.split())}" for comment in comments]
    lines += [
        rf"\ifdefined\CJK\else\expandafter\providecommand\csname u8:\detokenize{{{letter}}}"
        rf"\endcsname{{{{[U+{ord(letter):04X}]}}}}\fi%"
        for letter in sorted(set(body))
        if not letter.isascii()
    ]
    return "\n".join([*lines, body])


def format_booktabs(header: Sequence[str], rows: Iterable[Sequence[str]], alignment: str) -> str:
    """Return a `tabular` for the booktabs package, from cells that are LaTeX already."""
    head, *body = (" & ".join(row) + r" \\" for row in (header, *rows))
    start = rf"\begin{{tabular}}{{{alignment}}}"
    return "\n".join(
        [start, r"\toprule", head, r"\midrule", *body, r"\bottomrule", "\\end{tabular}\n"]
    )


def format_latex_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str | Estimate | None]],
    *,
    n_text_columns: int = 1,
) -> str:
    """Return a `tabular` for the booktabs package, with the first columns aligned left."""

    def format_cell(value: str | Estimate | None) -> str:
        if isinstance(value, str):
            return escape_latex(value)
        if value is None or not math.isfinite(value.value):
            return "--"
        center, interval = format_estimate(value)
        return f"${center}$ {{\\scriptsize ${interval}$}}" if interval else f"${center}$"

    head, *body = (list(map(format_cell, row)) for row in (header, *rows))
    return format_booktabs(head, body, "l" * n_text_columns + "r" * (len(header) - n_text_columns))


def choose_decimals(magnitude: float) -> int:
    """Return two decimals, or enough for two significant digits of a number below 0.1."""
    return 1 - math.floor(math.log10(magnitude)) if 1e-8 < magnitude < 0.1 else 2


def format_estimate(estimate: Estimate, decimals: int | None = None) -> tuple[str, str]:
    """Return the value and the interval as text. A part that is not finite is empty.

    By default there are two decimals, or two significant digits for numbers below 0.1.
    """
    magnitude = max((abs(number) for number in estimate if math.isfinite(number)), default=0)
    if decimals is None:
        decimals = choose_decimals(magnitude)
    value, low, high = (f"{number:z.{decimals}f}" for number in estimate)
    interval = f"[{low}, {high}]" if math.isfinite(estimate.low) else ""
    return value if math.isfinite(estimate.value) else "", interval
