"""What StableToken trains on: audio with its transcript in Whisper's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from espnet_ext.common.checkpoint import Checkpoint
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import read_json, seed_of
from espnet_ext.data.directory import Utterance

FRAMES_A_SECOND = 25


class WhisperText:
    def __init__(self, whisper: Checkpoint, language: str) -> None:
        self._tokenizer = Tokenizer.from_file(str(whisper.folder / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True  # A transcript that spells a special token stays text.
        task = [f"<|{language}|>", "<|transcribe|>"]
        if not read_json(whisper.folder / "generation_config.json").get("is_multilingual", True):
            task = []
        marks = ["<|startoftranscript|>", *task, "<|notimestamps|>", "<|endoftext|>"]
        if lacking := [mark for mark in marks if self._tokenizer.token_to_id(mark) is None]:
            raise UserError(
                f"'{whisper.name}' has no token {lacking[0]}: give a Whisper model and one of its languages"
            )
        *self.prompt, self.end = map(self._tokenizer.token_to_id, marks)
        self.most_tokens: int = whisper.config["max_target_positions"] - len(self.prompt)

    def encode(self, text: str) -> list[int]:
        shown = text.lower() if text.isupper() else text  # Whisper has seen little text in capitals.
        return list(self._tokenizer.encode(f" {shown}".rstrip(), add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids))).strip()


class SpokenText(NamedTuple):
    utterance: Utterance
    length: int
    text: list[int]
    seed: int


@dataclass(frozen=True)
class SpokenEpoch:
    """`spoken` holds each utterance with its seconds and its transcript, in this epoch's order."""

    spoken: Sequence[tuple[Utterance, float, str]]
    text: WhisperText
    batch_size: int
    seed: int
    number: int

    def __len__(self) -> int:
        return -(-len(self.spoken) // self.batch_size)

    def __getitem__(self, step: int) -> list[SpokenText]:
        return [
            SpokenText(
                utterance,
                int(np.ceil(seconds * FRAMES_A_SECOND)),
                self.text.encode(transcript),
                seed_of(self.seed, self.number, utterance.id),
            )
            for utterance, seconds, transcript in self.spoken[step * self.batch_size : (step + 1) * self.batch_size]
        ]
