"""Transcripts to the LLM's tokens and back."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from espnet_ext.common.checkpoint import Checkpoint
from espnet_ext.common.errors import UserError
from espnet_ext.data.sequences import Ints
from espnet_ext.data.table import canonical


def is_upper_case(transcripts: Iterable[str]) -> bool:
    """Such a corpus is shown to the LLM in lower case, which it knows far better, and restored without loss."""
    return all(text.lower().upper() == text for text in transcripts)


class TextCodec:
    def __init__(self, llm: Checkpoint, upper_case: bool) -> None:
        self.upper_case = upper_case
        self._tokenizer = Tokenizer.from_file(str(Path(llm.folder, "tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # A transcript that spells a special token stays text.
        ends = llm.config.get("eos_token_id")
        if ends is None:
            raise UserError(f"the LLM '{llm.name}' has no eos_token_id in its config.json")
        self.end: int = ends[0] if isinstance(ends, list) else ends

    def encode(self, transcripts: Sequence[str]) -> list[list[int]]:
        # With the space, the first word is spelt as it is anywhere else.
        texts = [f" {text.lower() if self.upper_case else text}".rstrip() for text in transcripts]
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokens of text that is already as the LLM sees it, and the characters that each covers."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: Ints) -> str:
        return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=False))

    def letters(self, transcripts: Iterable[str]) -> Ints:
        """The sorted code points of the transcripts, as the LLM sees them."""
        found = {letter for text in transcripts for letter in (text.lower() if self.upper_case else text)}
        return np.array(sorted(map(ord, found)))

    def output_ids(self, policy: str, seen: Ints) -> Ints:
        """The sorted tokens that the decoder may write, given those `seen` in the training transcripts."""
        chosen = {self.end, *seen.tolist()}
        if policy != "seen":
            spelling = {index: token for token, index in self._tokenizer.get_vocab(with_added_tokens=False).items()}
            letters = {letter for index in seen.tolist() for letter in spelling.get(index, "")}
            ordinary = spelling.keys() - self._tokenizer.get_added_tokens_decoder().keys()
            chosen |= {index for index in ordinary if policy == "all" or letters.issuperset(spelling[index])}
        return np.array(sorted(chosen))

    def words(self, ids: Sequence[int], log_probabilities: Sequence[float]) -> tuple[list[str], list[float]]:
        """Words, and for each the geometric mean of its tokens' probabilities."""
        prefixes = self._tokenizer.decode_batch([list(ids[:n]) for n in range(len(ids) + 1)], skip_special_tokens=False)
        words = prefixes[-1].split()
        evidence: list[list[float]] = [[] for _ in words]
        for before, after, log_probability in zip(prefixes, prefixes[1:], log_probabilities, strict=False):
            known, added = len(before.split()), after[len(before) :]
            continues = known > 0 and not before[-1].isspace() and not added[:1].isspace()
            first = known - continues
            # A token that is only a space belongs to the word that it opens.
            for word in evidence[first : max(len(after.split()), first + 1)]:
                word.append(log_probability)
        confidences = [math.exp(sum(word) / len(word)) if word else 0.0 for word in evidence]
        return [canonical(word.upper() if self.upper_case else word) for word in words], confidences
