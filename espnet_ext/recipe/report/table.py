"""A table that renders as Markdown and LaTeX, with its cells as plain text in both."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}"} | {c: f"\\{c}" for c in "&%$#_{}"}


def cell_text(value: object) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*|<\[&$]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"\\{found[0]}", text)


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""

    def markdown(self, level: int = 2) -> str:
        def line(cells: Sequence[object]) -> str:
            return f"|{'|'.join(markdown_text(cell_text(cell)) for cell in cells)}|"

        grid = "\n".join([line(self.header), line(["---"] * len(self.header)), *map(line, self.rows)])
        parts = [f"{'#' * level} {markdown_text(self.title)}", grid, markdown_text(self.caption)]
        return "\n\n".join(filter(None, parts)) + "\n"

    def latex(self) -> str:
        def line(cells: Sequence[object]) -> str:
            return " & ".join(latex_text(cell_text(cell)) for cell in cells) + r" \\"

        return "\n".join(
            [
                r"\begin{table*}\centering",
                rf"\caption{{{latex_text(f'{self.title}. {self.caption}'.strip())}}}",
                rf"\begin{{tabular}}{{{'l' * len(self.header)}}}\hline",
                line(self.header) + r" \hline",
                *map(line, self.rows),
                r"\hline\end{tabular}\end{table*}",
                "",
            ]
        )

    def plain(self) -> str:
        """Aligned columns, for a terminal."""
        cells = [[cell_text(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def interval_text(interval: Sequence[float] | None) -> str:
    """Rounded outwards, so that a narrow interval keeps a width."""
    return f"{math.floor(10 * interval[0]) / 10:.1f} to {math.ceil(10 * interval[1]) / 10:.1f}" if interval else "-"


def p_text(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"
