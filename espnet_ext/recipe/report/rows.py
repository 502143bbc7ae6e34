"""The rows of `results.json`, from which every table is made."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from espnet_ext.recipe.methods import ORACLE, ROVER, Member
from espnet_ext.recipe.report.suppression import list_suppressed
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.combinations import AnyDecode
from espnet_ext.recipe.stages.decoders import decode_directory
from espnet_ext.recipe.stages.scores import subset_text, subsets_of
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.scoring.metric import RATE_NAMES, Metric
from espnet_ext.scoring.score import SCORE_DIRECTORIES, Score
from espnet_ext.scoring.significance import compute_interval, compute_p_value
from espnet_ext.views.view import JOINT

Row = dict[str, Any]


@lru_cache(2)
def score_of(run: Run, member: Member, set_name: str) -> Score:
    return Score.load(decode_directory(run, *member, set_name))


def member_of(row: Row) -> Member:
    return Member(row["system"], row["view"])


def get_rate_name(rows: Iterable[Row]) -> str:
    """WER, CER or MER, or several joined by a slash if the rows' units differ."""
    return "/".join(dict.fromkeys(RATE_NAMES[row["unit"]] for row in rows))


def resolve_set_metric(run: Run, set_name: str) -> Metric:
    return run.config.scoring.resolve_metric(CheckedSet(run, set_name).table("text").values())


def build_rows(run: Run, decodes: Iterable[AnyDecode]) -> list[Row]:
    """A set's sources have rows of their own, whose `set` is `<set>/<source>`."""
    return [
        row for name, group in groupby(decodes, lambda decode: decode.set) for row in _rows_of_set(run, group, name)
    ]


def _rows_of_set(run: Run, decodes: Iterable[AnyDecode], set_name: str) -> Iterator[Row]:
    subsets, metric = subsets_of(run, set_name), resolve_set_metric(run, set_name)
    for decode in decodes:
        whole, folder = (
            score_of(run, Member(decode.system, decode.view), set_name),
            decode.directory.relative_to(run.exp),
        )
        parts = [
            (label, whole.only(keys), folder / SCORE_DIRECTORIES["wer"] / subset_text(label))
            for label, keys in subsets.items()
        ]
        suppressed_ids = list_suppressed(run, decode)
        for label, score, text in [(None, whole, folder / "text"), *parts]:
            suppressed = [score.tokens[key] for key in suppressed_ids if key in score.tokens]
            yield {
                "system": decode.system,
                "view": decode.view,
                "set": f"{set_name}/{label}" if label else set_name,
                "source": label,
                "unit": metric.unit,
                **score.summary(),
                "wer_interval": compute_interval(list(score.tokens.values())),
                "suppressed": len(suppressed),
                "suppressed_words": sum(counts.words for counts in suppressed),
                "hyp": str(text),
            }


def best_on_dev(run: Run, rows: Sequence[Row], among: Sequence[Member]) -> Member:
    """A member whose dev decode is missing or stale ranks last."""
    on_dev = {member_of(row): row["wer"] or 0 for row in rows if row["set"] == run.options.valid_set}
    return min(among, key=lambda member: on_dev.get(member, math.inf))


def add_comparisons(run: Run, rows: Sequence[Row]) -> None:
    """Tests a combination against its best member, and each view against the best system that has only one."""
    views = [member for member in dict.fromkeys(map(member_of, rows)) if member.view not in (ROVER, JOINT, ORACLE)]
    singles = [member for member in views if run.config.systems[member.system].method == "single"]
    whole = {(member_of(row), row["set"]): row for row in rows if row["source"] is None}
    for (member, set_name), row in whole.items():
        groups = [run.experiment.combinations[member.system]] if member.view in (ROVER, JOINT) else [singles, views]
        scored_groups = ([other for other in group if (other, set_name) in whole] for group in groups)
        baseline = best_on_dev(run, rows, next(filter(None, scored_groups), [member]))
        if member.view != ORACLE and member != baseline and row["words"]:
            row["against"], row["wer_change"] = "/".join(baseline), row["wer"] - whole[baseline, set_name]["wer"]
            row["p"] = compare_members(run, baseline, member, set_name)


def compare_members(run: Run, first: Member, second: Member, set_name: str) -> float:
    """The p-value of their difference on a whole set."""
    return compute_p_value(score_of(run, first, set_name).tokens, score_of(run, second, set_name).tokens)
