"""Writes data directories of LJSpeech's published units, from a local copy or from their repositories."""

import argparse
import ast
import lzma
import re
import unicodedata
from pathlib import Path

from espnet_ext.common.errors import UserError, some_of
from espnet_ext.common.progress import note
from espnet_ext.data.directory import write_generated_tables
from espnet_ext.data.download import fetch_file
from espnet_ext.data.table import read_lines, read_table

UNITS_PATH = "facebookresearch/speech-resynthesis/94d5e2d70b5ff9de4997771d26d2d4be2d5e5819/datasets/LJSpeech"
TEXT_PATH = "jaywalnut310/vits/2e561ba58618d021b5b8323d3765880f7e0ecfdb/filelists"
UPSTREAM_VIEWS = {"hubert": "hubert100", "cpc": "cpc100", "vqvae": "vqvae256"}
UPSTREAM_SETS = {"train": "train", "dev": "val", "test": "test"}
Tables = dict[str, dict[str, str]]


def read_units_file(path: Path) -> dict[str, str]:
    """Reads `path`, or else its xz-compressed form."""
    if path.is_file():
        return read_table(path)
    compressed_path = path.with_name(f"{path.name}.xz")
    try:
        with lzma.open(compressed_path, "rt", encoding="utf-8-sig") as file:
            rows = [[*line.strip().split(None, 1), ""] for line in file if line.strip()]
    except (lzma.LZMAError, EOFError, UnicodeDecodeError) as error:
        raise UserError(f"can't decompress {compressed_path}: {error}") from error
    if len(units := {row[0]: row[1] for row in rows}) < len(rows):
        raise UserError(f"{compressed_path} has duplicate utterance ids")
    return units


def read_local_set(directory: Path) -> Tables:
    if not (directory / "text").is_file():
        raise UserError(f"{directory / 'text'} is missing: LJSPEECH_UNITS must hold train/, dev/ and test/ (see db.sh)")
    tables = {name: read_table(directory / name) for name in ("text", "utt2dur")}
    return tables | {f"units.{view}": read_units_file(directory / f"units.{view}") for view in UPSTREAM_VIEWS}


def download_file(mirror: str, path: str) -> Path:
    destination = Path("downloads", path)
    fetch_file(f"{mirror}/{path}", destination)
    return destination


def normalize_transcript(text: str) -> str:
    """Upper case without accents or punctuation, except apostrophes inside words."""
    ascii_text = unicodedata.normalize("NFKD", text.replace("\u2019", "'")).encode("ascii", "ignore").decode()
    return " ".join(re.findall(r"[A-Z]+(?:'[A-Z]+)*", ascii_text.upper()))


def download_transcripts(mirror: str) -> dict[str, str]:
    """The file lists have lines `DUMMY1/LJ001-0001.wav|Text`."""
    paths = [f"{TEXT_PATH}/ljs_audio_text_{name}_filelist.txt" for name in UPSTREAM_SETS.values()]
    rows = (line.partition("|") for path in paths for line in read_lines(download_file(mirror, path)) if line.strip())
    return {Path(audio_path).stem: normalize_transcript(text) for audio_path, _, text in rows}


def download_set(mirror: str, name: str, transcripts: dict[str, str]) -> Tables:
    """Each line of a unit file is a Python dict with the keys `audio`, `duration` and one for the units."""
    tables: Tables = {"utt2dur": {}}
    for view, upstream_view in UPSTREAM_VIEWS.items():
        path = download_file(mirror, f"{UNITS_PATH}/{upstream_view}/{UPSTREAM_SETS[name]}.txt")
        units = tables[f"units.{view}"] = {}
        try:
            for record in map(ast.literal_eval, filter(str.strip, read_lines(path))):
                key = Path(record.pop("audio")).stem
                tables["utt2dur"].setdefault(key, str(record.pop("duration")))
                (units[key],) = record.values()
        except (SyntaxError, ValueError, KeyError) as error:
            raise UserError(f"can't parse {path} ({error}): delete it and run again") from error
    if missing := sorted(tables["utt2dur"].keys() - transcripts.keys()):
        raise UserError(f"the downloaded file lists have no transcript for {some_of(missing)}")
    return tables | {"text": {key: transcripts[key] for key in tables["utt2dur"]}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("datadir", type=Path)
    parser.add_argument("--mirror", default="https://raw.githubusercontent.com")
    args = parser.parse_args()
    note("The LJSpeech units are for non-commercial use only: CC BY-NC 4.0, Polyak et al., Interspeech 2021")
    transcripts = {} if args.corpus else download_transcripts(args.mirror)
    for name in UPSTREAM_SETS:
        tables = (
            read_local_set(Path(args.corpus, name)) if args.corpus else download_set(args.mirror, name, transcripts)
        )
        write_generated_tables(args.datadir / name, tables)


if __name__ == "__main__":
    main()
