"""Writes Kaldi data directories from the Parquet shards of the Loquacious Set, one shard at a time."""

import argparse
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import pyarrow
from pyarrow.parquet import ParquetFile

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import atomic, file_digest, read_json, write_json, write_lines
from espnet_ext.common.progress import progress
from espnet_ext.data.corpus.ordering import make_speaker_prefix
from espnet_ext.data.directory import Entry, write_directory
from espnet_ext.data.table import read_lines

REVISION = "0e84cdb9e4b826afaabca5d33ec9453b11aacef3"
HUB = f"hf://datasets/speechbrain/LoquaciousSet@{REVISION}"
SOURCES = {"voxpopuli": r"PLENARY", "common_voice": r"common_voice", "librispeech": r"^[\d-]+$", "yodas": r"\.wav$"}


def get_source(key: str) -> str:
    return next((source for source, pattern in SOURCES.items() if re.search(pattern, key)), "other")


def select_shards(paths: Iterable[str], directory: str, split: str) -> list[str]:
    """A split with a shard missing is refused, since its score would be of part of the set."""
    shards = sorted(path for path in paths if re.search(rf"/{split}-\d+-of-\d+\.parquet$", path))
    totals = {int(path.rsplit("-", 1)[1].split(".")[0]) for path in shards}
    if totals != {len(shards)}:
        raise UserError(f"{directory} has {len(shards)} of {max(totals, default='its')} {split}-*.parquet shards")
    return shards


def list_local_shards(directory: Path, split: str) -> dict[str, str]:
    """Each shard's path and SHA-256."""
    shards = select_shards(map(str, directory.glob("*")), str(directory), split)
    return {path: file_digest(Path(path)) for path in progress(shards, f"hashing {directory.name}")}


def list_hub_shards(url: str, split: str, audio_directory: Path) -> dict[str, str]:
    """Each shard's URL and SHA-256. The listing of a revision never changes, so it is stored for offline runs."""
    listing = audio_directory / f"shards-{REVISION[:8]}.json"
    if not listing.is_file():
        storage, path = fsspec.url_to_fs(url)
        files = {f"hf://{file['name']}": file for file in storage.ls(path, detail=True)}
        write_json(listing, {name: files[name]["lfs"].sha256 for name in select_shards(files, url, split)})
    return read_json(listing)


def unpack_shard(shard: Any, archive: Path) -> Iterator[list[Any]]:
    """Copies the audio, still encoded, into one Kaldi archive, so that millions of rows make few files."""
    with atomic(archive) as temp_path, temp_path.open("wb") as out:
        for batch in ParquetFile(shard, buffer_size=8 << 20, pre_buffer=False).iter_batches(64):
            for row in batch.to_pylist():
                key, audio, source = "_".join(row["ID"].split()), row["wav"]["bytes"], get_source(row["ID"])
                # A speaker is part of the id, as Kaldi's sorting needs. Some rows name none.
                speaker = make_speaker_prefix(re.sub(r"\s", "_", f"{source}_{row['spk_id'] or 'unknown'}"))
                out.write(f"{speaker}-{key} ".encode())
                yield [f"{speaker}-{key}", out.tell(), row["text"] or "", speaker, source]
                out.write(b"AUDIO\x08" + len(audio).to_bytes(8, "little") + audio)  # kaldiio's entry for encoded audio.


def read_shards(shards: dict[str, str], audio_directory: Path) -> Iterator[Entry]:
    """An archive is named after its shard's content, so a shard is unpacked once, wherever it is read from."""
    for shard, digest in progress(shards.items(), f"reading {audio_directory.name}"):
        archive = audio_directory / f"{Path(shard).stem}-{digest[:8]}.ark"
        index = archive.with_suffix(".jsonl")
        if not (index.is_file() and archive.is_file()):
            try:
                with fsspec.filesystem("hf" if shard.startswith("hf://") else "file").open(shard) as content:
                    write_lines(index, map(json.dumps, unpack_shard(content, archive)))
            except (pyarrow.ArrowInvalid, KeyError) as error:
                raise UserError(f"{shard} is not a Loquacious shard, or is damaged: {error}") from error
        for key, offset, *labels in map(json.loads, read_lines(index)):
            yield Entry(key, f"{archive.absolute()}:{offset}", *labels)


def remove_stale_archives(datadir: Path, audio_directory: Path) -> None:
    """Deletes the archives that no wav.scp in `datadir` refers to, which are those of shards that changed."""
    lines = (line for table in datadir.glob("*/wav.scp*") for line in read_lines(table))
    referenced = {line.rpartition(":")[0].rpartition("/")[2] for line in lines}
    for archive in audio_directory.glob("*-of-*.ark"):
        if archive.name not in referenced:
            archive.with_suffix(".jsonl").unlink(missing_ok=True)
            archive.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("datadir", type=Path)
    parser.add_argument("--sets", required=True)
    parser.add_argument("--size", choices=["small", "medium", "large", "clean"], default="small")
    args = parser.parse_args()
    for split in (split for split in ("dev", "test", "train") if split in args.sets.split()):
        subdirectory = args.size if split == "train" else split
        audio_directory = args.datadir / "audio" / subdirectory
        try:
            if args.corpus:
                shards = list_local_shards(Path(args.corpus, subdirectory).absolute(), split)
            else:
                shards = list_hub_shards(f"{HUB}/{subdirectory}", split, audio_directory)
            entries = list(read_shards(shards, audio_directory))
        except UserError:
            raise
        except Exception as error:  # The Hub client's errors share no base class.
            raise UserError(
                f"can't read {args.corpus or HUB} ({error}): check the network and run again to resume, "
                "or set LOQUACIOUS to a copy"
            ) from error
        write_directory(args.datadir / split, entries)
        remove_stale_archives(args.datadir, audio_directory)


if __name__ == "__main__":
    main()
