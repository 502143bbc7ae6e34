"""Tuning ROVER on an 11 x 11 grid, against a rover and an sclite call for each point, on all cores.

HYPOTHESES names a folder with Kaldi text `ref`, `b2`, `s2` and `b1`: recognisers' output for LibriSpeech test-other,
from facebookresearch/fbai-speech. They have no confidences, so seeded ones are made up, higher for right words.
"""

import os
import random
import re
import tempfile
from functools import partial
from pathlib import Path

from harness import Contender, arguments, race, report

from espnet_ext.common.parallel import ordered_map
from espnet_ext.data.table import read_text
from espnet_ext.scoring.counts import total
from espnet_ext.scoring.rover import Decode, Voting, Words, rover, texts_of
from espnet_ext.scoring.sclite import align, pairs_of
from espnet_ext.scoring.sctk import run_sctk
from espnet_ext.scoring.tuning import grid_errors, voting_grid

GRID = voting_grid(["avgconf"], 11)


def read_inputs(folder: Path) -> tuple[dict[str, str], list[Decode]]:
    reference, chooser = read_text(folder / "ref"), random.Random(0)

    def with_confidences(key: str, text: str) -> Words:
        right = reference[key].split()
        return Words(text.split(), [round(chooser.betavariate(8 if w in right else 3, 2), 6) for w in text.split()])

    texts = [read_text(folder / name) for name in ("b2", "s2", "b1")]
    return reference, [{key: with_confidences(key, text) for key, text in own.items()} for own in texts]


def ours(folder: Path) -> Contender:
    reference, decodes = read_inputs(folder)

    def run() -> tuple[list[int], int]:
        """SCTK itself then writes and scores the chosen point."""
        errors = grid_errors(reference, decodes, GRID)
        final = texts_of(rover(decodes, GRID[errors.index(min(errors))]))
        return errors, total(one.counts for one in align(pairs_of(reference, final))).errors

    return Contender(run)


def peer(folder: Path) -> Contender:
    (reference, decodes), scratch = read_inputs(folder), tempfile.TemporaryDirectory()
    keys = sorted(reference)
    Path(scratch.name, "ref").write_text("".join(f"{reference[key]} (s-{n})\n" for n, key in enumerate(keys)))
    for system, decode in enumerate(decodes):
        rows = [
            (n, *pair)
            for n, key in enumerate(keys)
            for pair in [("<s>", 1), *zip(*decode[key], strict=True), ("</s>", 1)]
        ]
        Path(scratch.name, str(system)).write_text(
            "".join(f"{n:05d} A 0 0 {word} {value}\n" for n, word, value in rows)
        )

    def errors_at(voting: Voting) -> int:
        name, words = f"{voting.alpha}-{voting.null_confidence}", [list[str]() for _ in keys]
        inputs = [text for system in range(len(decodes)) for text in ("-h", str(system), "ctm")]
        settings = ["-m", voting.method, "-a", str(voting.alpha), "-c", str(voting.null_confidence), "-f", "0"]
        run_sctk("rover", [*inputs, "-o", name, *settings], scratch.name)
        for number, _, _, _, word, _ in map(str.split, Path(scratch.name, name).read_text().splitlines()):
            words[int(number)] += [] if word in ("<s>", "</s>") else [word]
        Path(scratch.name, name).write_text("".join(f"{' '.join(own)} (s-{n})\n" for n, own in enumerate(words)))
        summary = run_sctk(
            "sclite", ["-r", "ref", "trn", "-h", name, "trn", "-i", "rm", "-o", "rsum", "stdout"], scratch.name
        )
        return int(re.findall(r"\d+", re.findall(r"\| *Sum .*", summary)[0])[6])

    return Contender(lambda: list(ordered_map(errors_at, GRID)), lambda: errors_at(GRID[0]))


def main() -> None:
    args = arguments(__doc__).parse_args()
    args.device = "cpu"  # SCTK has no other.
    if not os.environ.get("HYPOTHESES"):
        raise SystemExit(__doc__)
    folder = Path(os.environ["HYPOTHESES"])
    figures, found = race({"ours": partial(ours, folder), "peer": partial(peer, folder)}, args, once=("peer",))
    errors, final = found["ours"]
    choice = GRID[errors.index(min(errors))]
    figures |= {"alpha": choice.alpha, "null_confidence": choice.null_confidence, "errors": final}
    report(args, figures | {"agree": errors == found["peer"] and final == min(errors)})


if __name__ == "__main__":
    main()
