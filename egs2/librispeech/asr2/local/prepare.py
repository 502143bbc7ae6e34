"""Writes the Kaldi data directories of LibriSpeech and Mini LibriSpeech that a run names."""

import argparse
from functools import cache
from pathlib import Path

from espnet_ext.common.errors import UserError, some_of, unknown
from espnet_ext.data.directory import Entry, write_directory
from espnet_ext.data.download import fetch_archive
from espnet_ext.data.table import read_table

# Each part's OpenSLR resource and MD5 sum.
PARTS = {
    "dev-clean": (12, "42e2234ba48799c1f50f24a7926300a1"),
    "dev-other": (12, "c8d0bcc9cca99d4f8b62fcc847357931"),
    "test-clean": (12, "32fa31d27d2e1cad72775fee3f4849a9"),
    "test-other": (12, "fb5a50374b501bb3bac4815ee91d3135"),
    "train-clean-100": (12, "2a93770f6d5c6c964bc36631d331a522"),
    "train-clean-360": (12, "c0e676e450a7ff2f54aeade5171606fa"),
    "train-other-500": (12, "d1a0fd59409feb2c614ce4d30c387708"),
    "dev-clean-2": (31, "6d7ab67ac6a1d2c993d050e16d61080d"),
    "train-clean-5": (31, "5df7d4e78065366204ca6845bb08f490"),
}
SETS = {part.replace("-", "_"): [part] for part in PARTS} | {
    "dev": ["dev-clean", "dev-other"],
    "train_460": ["train-clean-100", "train-clean-360"],
    "train_960": ["train-clean-100", "train-clean-360", "train-other-500"],
}


@cache
def read_part(folder: Path) -> list[Entry]:
    if not folder.is_dir():
        raise UserError(
            f"{folder} is missing: LIBRISPEECH must be the folder that holds LibriSpeech/. "
            "For Mini LibriSpeech, add --train_set train_clean_5"
        )
    entries = [
        Entry(key, str(listing.parent / f"{key}.flac"), text, key.split("-")[0])
        for listing in sorted(folder.glob("*/*/*.trans.txt"))
        for key, text in read_table(listing).items()
    ]
    if unlisted := {file.stem for file in folder.glob("*/*/*.flac")} - {entry.id for entry in entries}:
        raise UserError(f"{folder} has audio without a transcript: {some_of(sorted(unlisted))}")
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("datadir", type=Path)
    parser.add_argument("--sets", required=True)
    parser.add_argument("--mirror", default="https://www.openslr.org/resources")
    args = parser.parse_args()
    corpus = Path(args.corpus or "downloads").absolute()
    for name in args.sets.split():
        if name not in SETS and not (args.datadir / name).is_dir():  # Sets made by hand are left as they are.
            raise unknown("set", name, SETS)
    for name in filter(SETS.__contains__, args.sets.split()):
        for part in () if args.corpus else SETS[name]:
            fetch_archive(f"{args.mirror}/{PARTS[part][0]}/{part}.tar.gz", PARTS[part][1], corpus)
        entries = [entry for part in SETS[name] for entry in read_part(corpus / "LibriSpeech" / part)]
        write_directory(args.datadir / name, entries)


if __name__ == "__main__":
    main()
