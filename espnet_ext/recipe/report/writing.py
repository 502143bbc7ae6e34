"""Writes every report of a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from espnet_ext.common.files import write_json, write_lines
from espnet_ext.recipe.report import summary
from espnet_ext.recipe.report.html import html_report
from espnet_ext.recipe.report.paper import paper_tables
from espnet_ext.recipe.report.rows import add_comparisons, build_rows
from espnet_ext.recipe.report.suppression import iter_suppression_notes
from espnet_ext.recipe.report.table import markdown_text
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.combinations import AnyDecode


def write_reports(run: Run, decodes: Sequence[AnyDecode], omitted: Mapping[str, str], directory: Path) -> None:
    """`decodes` are grouped by set. `omitted` maps each earlier result that has no row to the reason."""
    names = list(dict.fromkeys(decode.system for decode in decodes))
    rows = build_rows(run, decodes)
    add_comparisons(run, rows)
    write_json(directory / "results.json", rows)

    systems = [name for name in names if name in run.experiment.systems]
    tables = [*summary.error_tables(rows), summary.significance_table(rows), summary.stream_table(run, systems)]
    notes = [*summary.notes(run, names, rows, omitted), *iter_suppression_notes(decodes, rows)]
    intro = [f"{markdown_text(run.config.note)}\n"] if run.config.note else []
    listed = ["## Notes\n", *(f"- {markdown_text(line)}" for line in notes)] if notes else []
    write_lines(directory / "RESULTS.md", ["# RESULTS\n", *intro, *(table.markdown() for table in tables), *listed])

    paper = paper_tables(run, rows)
    write_lines(directory / "tables.md", ["# The paper's tables\n", *intro, *(table.markdown() for table in paper)])
    write_lines(directory / "tables.tex", [table.latex() for table in paper])
    write_lines(
        directory / "report.html", [html_report(run, decodes, [*tables, *(paper if len(names) > 1 else [])], notes)]
    )
