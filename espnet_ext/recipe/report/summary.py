"""The tables and notes of `RESULTS.md`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from espnet_ext.common.errors import some_of
from espnet_ext.data.sequences import Sequences
from espnet_ext.data.table import read_table
from espnet_ext.recipe.methods import ORACLE, ROVER, Member
from espnet_ext.recipe.report.rows import Row, compare_members, get_rate_name, member_of
from espnet_ext.recipe.report.table import Table, interval_text, p_text
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.combinations import RoverTuning
from espnet_ext.recipe.stages.decoders import TrainedDecoder
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.recipe.stages.sounds import Recorded
from espnet_ext.recipe.stages.streams import TokensOfSet, units_behind
from espnet_ext.scoring.metric import RATE_NAMES, TOKEN_NAMES
from espnet_ext.views.view import JOINT

_ESPNET_COLUMNS = ["dataset", "Snt", "Wrd", "Corr", "Sub", "Del", "Ins", "Err", "S.Err"]


def _label(row: Row) -> str:
    return f"{row['system']}/{row['view']}/{row['set']}"


def _espnet_cells(row: Row, size: str, prefix: str) -> list[object]:
    sub, deleted, inserted = (row[prefix + kind] for kind in ("sub", "del", "ins"))
    counts = [row[size] - sub - deleted, sub, deleted, inserted, sub + deleted + inserted]
    rates = [f"{100 * count / row[size]:.1f}" if row[size] else None for count in counts]
    wrong = f"{100 * row[f'{prefix}wrong_utterances'] / row['utterances']:.1f}"
    return [_label(row), row["utterances"], row[size], *rates, wrong]


def error_tables(rows: Sequence[Row]) -> list[Table]:
    """A table for each scoring unit other than characters, and one for characters."""
    oracle_caption = "The oracle picks each utterance's best hypothesis by its reference: it is a bound, not a system."
    captions = {"word": "", "mixed": "A token is a character of a script without spaces, or a word of another script."}
    tables = [
        (RATE_NAMES[unit], cells, caption)
        for unit, caption in captions.items()
        if (cells := [_espnet_cells(row, "words", "") for row in rows if row["unit"] == unit])
    ]
    units = {row["unit"] for row in rows}
    if "word" not in units:
        spaces = "Spaces do not count."
    else:
        spaces = "Spaces count, as in ESPnet." if len(units) == 1 else "Spaces count only for the sets with a WER."
    tables.append(("CER", [_espnet_cells(row, "chars", "char_") for row in rows], spaces))
    return [
        Table(title, _ESPNET_COLUMNS, cells, caption if index else f"{caption} {oracle_caption}".strip())
        for index, (title, cells, caption) in enumerate(tables)
    ]


def significance_table(rows: Sequence[Row]) -> Table:
    def comparison(row: Row) -> list[object]:
        return [row["against"], f"{row['wer_change']:+.2f}", p_text(row["p"])] if "against" in row else ["", "", ""]

    return Table(
        "Intervals and significance",
        ["dataset", get_rate_name(rows), "95% interval", "against", "change", "p"],
        [[_label(row), row["wer"], interval_text(row["wer_interval"]), *comparison(row)] for row in rows],
        "p is from an exact paired permutation test, not corrected for the number of tests. The baseline is chosen on "
        "the dev set. Intervals and p treat utterances as independent, and do not cover the variation between seeds.",
    )


def stream_table(run: Run, systems: Sequence[str]) -> Table:
    trainer, rows = run.trainer, []
    train = trainer.options.train_set
    seconds = sum(CheckedSet(trainer, train).seconds().values())
    for stream in dict.fromkeys(stream for name in systems for stream in run.experiment.systems[name].streams):
        tokens = Sequences(TokensOfSet(trainer, stream, Recorded(train)).directory).counts
        units = [Sequences(source.directory).counts for source in units_behind(trainer, stream, Recorded(train))]
        rate, shares = float(tokens.sum() / seconds), tokens[tokens > 0] / tokens.sum()
        used = " + ".join(f"{np.count_nonzero(counts)}/{len(counts)}" for counts in units)
        bits = [rate * float(np.log2(len(tokens))), rate * float(-shares @ np.log2(shares))]
        rows.append([stream, rate, *bits, used, f"{len(shares)}/{len(tokens)}"])
    header = ["stream", "tokens/s", "bit/s", "entropy bit/s", "units used", "pieces used"]
    return Table("Streams", header, rows, f"On {train}. bit/s is tokens/s times log2 of the number of pieces.")


def notes(run: Run, names: Sequence[str], rows: Sequence[Row], omitted: Mapping[str, str]) -> list[str]:
    """`omitted` maps each earlier result that has no row to the reason."""
    labels_by_reason = defaultdict(list)
    for label, reason in omitted.items():
        labels_by_reason[reason].append(label)
    lines = [
        f"Earlier results of {some_of(labels, 12)} are omitted, and their files are kept: {reason}."
        for reason, labels in labels_by_reason.items()
    ]
    for name in names:
        if Member(name, ROVER) in map(member_of, rows):
            choice = RoverTuning(run.trainer, name).choice
            voting, order = choice["voting"], ", ".join("/".join(member) for member in choice["order"])
            lines.append(
                f"ROVER of {name}: {voting['method']}, alpha {voting['alpha']:g}, null confidence "
                f"{voting['null_confidence']:g}, over {order}. It votes on {TOKEN_NAMES[voting['unit']]}. "
                f"Tuned on {run.trainer.options.valid_set}."
            )
        if name in run.experiment.systems:
            listing = TrainedDecoder(run.trainer, name).directory / "dropped"
            if dropped := read_table(listing):
                lines.append(
                    f"{name} left {len(dropped)} utterances out of training for their length: see {name}/train/dropped."
                )
    return lines + list(_verdicts(run, rows))


def _verdicts(run: Run, rows: Sequence[Row]) -> Iterator[str]:
    """What each combination gives on each set, against the view that is best on that very set."""
    wer = {(member_of(row), row["set"]): row["wer"] or 0 for row in rows}
    for row in rows:
        member, set_name, combined = member_of(row), row["set"], row["wer"] or 0
        members = run.experiment.combinations[member.system] if member.view in (ROVER, JOINT) else []
        if not (candidates := [(wer[other, set_name], other) for other in members if (other, set_name) in wer]):
            continue
        (alone, best), is_whole_set = min(candidates), row["source"] is None
        way = f"{'ROVER' if member.view == ROVER else 'the joint search'} of {member.system}"
        gap = alone - wer.get((Member(member.system, ORACLE), set_name), alone)
        test = f" (p: {p_text(compare_members(run, best, member, set_name))})" if is_whole_set else ""
        if combined > alone:
            yield (
                f"On {set_name}, {way} has a higher {get_rate_name([row])} than {'/'.join(best)} alone: "
                f"{combined:.2f}% against {alone:.2f}%{test}."
            )
        elif gap > 0 and is_whole_set:
            closed = (alone - combined) / gap
            yield f"On {set_name}, {way} closes {closed:.0%} of the gap from its best view to the oracle{test}."
