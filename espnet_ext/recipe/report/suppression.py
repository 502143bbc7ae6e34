"""What `search.min_evidence` suppressed as non-speech."""

from collections.abc import Iterator, Sequence
from typing import Any

from espnet_ext.data.table import read_text
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.combinations import AnyDecode
from espnet_ext.recipe.stages.decoders import SUPPRESSED, DecodedView


def list_suppressed(run: Run, decode: AnyDecode) -> list[str]:
    """Utterance ids. For a combination, those with an empty hypothesis that any of its members suppressed."""
    if isinstance(decode, DecodedView):
        return decode.read_suppressed()
    members = run.experiment.combinations[decode.system]
    suppressed = {key for member in members for key in DecodedView(run, *member, decode.set).read_suppressed()}
    hypotheses = read_text(decode.directory / "text") if suppressed else {}
    return [key for key in sorted(suppressed) if not hypotheses[key]]


def iter_suppression_notes(decodes: Sequence[AnyDecode], rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """A line for each system that has a threshold, and one for each of its decodes that suppressed an utterance."""
    thresholds: dict[str, dict[str, float]] = {}
    for decode in decodes:
        if isinstance(decode, DecodedView) and (threshold := decode.read_min_evidence()):
            thresholds.setdefault(decode.system, {})[decode.view] = threshold
    affected = [row for row in rows if row["suppressed"] and row["source"] is None]
    for system, by_view in thresholds.items():
        values = ", ".join(f"{threshold:g} for {view}" for view, threshold in by_view.items())
        is_affected = any(row["system"] == system for row in affected)
        outcome = f"The ids that it suppressed are in {system}/decode/<view>/<set>/{SUPPRESSED}."
        yield f"search.min_evidence of {system} is {values}. {outcome if is_affected else 'It suppressed nothing.'}"
    for row in affected:
        yield (
            f"On {row['set']}, {row['system']}/{row['view']} suppressed {row['suppressed']} of {row['utterances']} "
            f"utterances as non-speech, which deletes {row['suppressed_words']} of {row['words']} reference tokens."
        )
