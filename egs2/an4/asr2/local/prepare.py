"""Writes AN4's Kaldi data directories, split as in ESPnet."""

import argparse
import re
import shutil
import subprocess
from pathlib import Path

from espnet_ext.common.errors import UserError
from espnet_ext.data.directory import Entry, write_directory
from espnet_ext.data.table import read_lines

REPOSITORY = "https://github.com/cmusphinx/an4"
DEV_UTTERANCES = 100


def cloned() -> Path:
    corpus, partial = Path("downloads/an4"), Path("downloads/an4.partial")
    if not corpus.is_dir():
        shutil.rmtree(partial, ignore_errors=True)
        if subprocess.call(["git", "clone", "--quiet", "--depth", "1", REPOSITORY, str(partial)]):
            raise UserError(f"can't clone {REPOSITORY}: set AN4 to a copy")
        partial.rename(corpus)
    return corpus


def read_part(corpus: Path, part: str) -> list[Entry]:
    listing = corpus / "etc" / f"an4_{part}.fileids"
    if not listing.is_file():
        raise UserError(f"{listing} is missing: AN4 must be the folder that holds etc/ and wav/")
    lines = read_lines(listing.with_suffix(".transcription"))
    texts = {m[2]: re.sub(r"</?s>", "", m[1]) for line in lines if (m := re.match(r"(.*)\((\S+)\)\s*$", line))}
    entries = []
    for file in map(Path, "".join(read_lines(listing)).split()):
        if file.name not in texts:
            raise UserError(f"{listing.with_suffix('.transcription')} has no line for {file.name}")
        prompt, speaker, microphone = file.name.split("-")
        audio = corpus.absolute() / "wav" / f"{file}.wav"
        entries.append(Entry(f"{speaker}-{prompt}-{microphone}", str(audio), texts[file.name], speaker))
    return sorted(entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("datadir", type=Path)
    args = parser.parse_args()
    corpus = Path(args.corpus) if args.corpus else cloned()
    train = read_part(corpus, "train")
    parts = {"train": train, "train_dev": train[:DEV_UTTERANCES], "train_nodev": train[DEV_UTTERANCES:]}
    for name, entries in (parts | {"test": read_part(corpus, "test")}).items():
        write_directory(args.datadir / name, entries)


if __name__ == "__main__":
    main()
