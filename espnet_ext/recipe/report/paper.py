"""The paper's six tables, with the rows that a run's systems fill."""

from collections.abc import Sequence

from espnet_ext.recipe.methods import ORACLE, ROVER, Member
from espnet_ext.recipe.report.published import published
from espnet_ext.recipe.report.rows import Row, best_on_dev, get_rate_name, member_of
from espnet_ext.recipe.report.table import Table, cell_text, interval_text
from espnet_ext.recipe.run import Run


def _format_rates(row: Row | None) -> str | None:
    if row is None:
        return None
    character_rate = "" if row["unit"] == "char" else f" / {cell_text(row['cer'])}"
    return f"{cell_text(row['wer'])}{character_rate} ({interval_text(row['wer_interval'])})"


def paper_tables(run: Run, rows: Sequence[Row]) -> list[Table]:
    found = {(member_of(row), row["set"]): row for row in rows}
    members = list(dict.fromkeys(member for member, _ in found))
    rate_name = get_rate_name(rows)
    caption = (
        f"{rate_name}{'' if rate_name == 'CER' else ' / CER'} in %, with the {rate_name}'s 95% interval. "
        "The best view is chosen on the dev set."
    )

    def kind(name: str) -> str:
        if spec := run.config.systems.get(name):
            return "pair" if spec.method == "multi_view" and len(spec.of) == 2 else spec.method
        return "singles" if all(kind(m.system) == "single" for m in run.experiment.combinations[name]) else "other"

    def of(*kinds: str, without: Sequence[str] = (ROVER,)) -> list[Member]:
        return [m for wanted in kinds for m in members if kind(m.system) == wanted and m.view not in without]

    def table(title: str, listed: Sequence[Member], sets: Sequence[str]) -> Table:
        columns: dict[str, list[str | None]] = {}
        for name in sets:
            columns[name] = [_format_rates(found.get((member, name))) for member in listed]
            if any(theirs := [published(run, member, name) for member in listed]):
                columns[f"{name}, published"] = theirs
        cells = [[*member, *(column[i] for column in columns.values())] for i, member in enumerate(listed)]
        return Table(title, ["system", "view", *columns], cells if sets else [], caption)

    labels = {row["set"]: row["source"] for row in rows}
    sets = [name for name, source in labels.items() if source is None or source.startswith("without_")]
    singles, fusions = of("single"), of("early_fusion", "tag_fusion", "pipe_fusion", "string_fusion")
    best_single = [best_on_dev(run, rows, singles)] if singles and fusions else []
    rovers = [member for member in of("singles", "multi_view", "other", without=()) if member.view == ROVER]
    combined = [m for one in rovers for m in (best_on_dev(run, rows, run.experiment.combinations[one.system]), one)]
    by_source = [name for name in labels if name not in sets]
    tables = [
        table("Table I: single encoders and multi-view training", of("single", "singles", "multi_view"), sets),
        table("Table II: fusion baselines", best_single + fusions, sets),
        table("Table III: by source", of("single", "multi_view", without=(ROVER, ORACLE)), by_source),
        table("Table IV: budget and repetition controls", of("same", "split", "repeat"), sets),
        table("Table V: pairs of encoders", of("pair"), sets),
        table("Table VI: ROVER", combined, sets),
    ]
    return [table for table in tables if table.rows]
