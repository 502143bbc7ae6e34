"""The classes of a CTC head: the LLM's tokens, or letters. Class 0 is the blank."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.best_path import Labels
from espnet_ext.decoder.options import DecoderOptions
from espnet_ext.decoder.text import TextCodec

Probabilities = NDArray[np.float32]


class Spelling(Protocol):
    symbols: Ints  # Sorted. Class n is symbol n - 1.
    is_boundary: NDArray[np.bool_]  # For each class: is what follows it tokenized apart from what precedes it?

    def classes(self, text: Ints) -> Ints:
        """The CTC labels of a tokenized transcript."""

    def tokens(self, candidates: Ints, probabilities: Probabilities) -> tuple[Ints, Probabilities]:
        """From each peak's likeliest symbols, by index, to each drafted token's candidates and their probabilities."""

    def spell(self, alternatives: Sequence[Labels]) -> list[tuple[list[int], int]]:
        """The tokens of each, and the number of words that it begins."""


def _classes(symbols: Ints, wanted: Ints) -> Ints:
    """Dev sets may hold symbols that have no class. They are left out."""
    return np.searchsorted(symbols, wanted[np.isin(wanted, symbols)]) + 1


class TokenSpelling:
    """Best for a small closed vocabulary, and it passes its runners-up on to the LLM."""

    def __init__(self, symbols: Ints, codec: TextCodec) -> None:
        self.symbols, self.codec, self.is_boundary = symbols, codec, np.ones(len(symbols) + 1, bool)

    def classes(self, text: Ints) -> Ints:
        return _classes(self.symbols, text)

    def tokens(self, candidates: Ints, probabilities: Probabilities) -> tuple[Ints, Probabilities]:
        return self.symbols[candidates], probabilities

    def spell(self, alternatives: Sequence[Labels]) -> list[tuple[list[int], int]]:
        spelt = [self.symbols[np.array(labels, int) - 1] for labels in alternatives]
        return [(ids.tolist(), self.codec.decode(ids).count(" ")) for ids in spelt]


class LetterSpelling:
    """Spells words that were never heard. It needs more speech tokens a second than letters."""

    def __init__(self, symbols: Ints, codec: TextCodec) -> None:
        self.symbols, self.codec, self.is_boundary = symbols, codec, np.append(False, symbols == ord(" "))
        self._letters = ["", *map(chr, symbols)]

    def classes(self, text: Ints) -> Ints:
        return _classes(self.symbols, np.array([ord(letter) for letter in self.codec.decode(text).strip()], int))

    def tokens(self, candidates: Ints, probabilities: Probabilities) -> tuple[Ints, Probabilities]:
        letters, sure = " ", [1.0]
        for index, probability in zip(candidates[:, 0].tolist(), probabilities[:, 0].tolist(), strict=True):
            if not (chr(self.symbols[index]) + letters[-1]).isspace():
                letters, sure = letters + chr(self.symbols[index]), [*sure, probability]
        ids, spans = self.codec.encode_with_spans(letters.rstrip())
        weakest = [min(sure[start:stop], default=1.0) for start, stop in spans]
        return np.array(ids, np.int64)[:, None], np.array(weakest, np.float32)[:, None]

    def spell(self, alternatives: Sequence[Labels]) -> list[tuple[list[int], int]]:
        words = ["".join(map(self._letters.__getitem__, labels)).split() for labels in alternatives]
        return list(zip(self.codec.encode([" ".join(own) for own in words]), map(len, words), strict=True))


def uses_letters(options: DecoderOptions) -> bool:
    return options.draft is not None and options.draft.spelling == "letters"


def spelling_of(options: DecoderOptions, symbols: Ints, codec: TextCodec) -> Spelling:
    return LetterSpelling(symbols, codec) if uses_letters(options) else TokenSpelling(symbols, codec)
