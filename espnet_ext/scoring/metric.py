"""What an error rate counts: the scoring unit, and the case folding under which two tokens are equal."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, Self

import regex

from espnet_ext.common.errors import UserError
from espnet_ext.data.normalize import lower_case, parse_language
from espnet_ext.data.table import canonical

Unit = Literal["word", "char", "mixed"]
UnitOption = Literal["auto", "word", "char", "mixed"]

RATE_NAMES: dict[str, str] = {"word": "WER", "char": "CER", "mixed": "MER"}
TOKEN_NAMES: dict[str, str] = {"word": "words", "char": "characters", "mixed": "tokens"}
MAX_WORDS, MAX_CHARACTERS = 20_000, 200_000
_MAX_MINORITY_FRACTION = 0.05

# Line_Break=SA is Thai, Lao, Khmer, Myanmar and the Tai scripts. The ranges are CJK punctuation and kana marks.
# Script_Extensions would also match the middle dot of Catalan and combining marks of Latin.
_UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}\p{Line_Break=SA}"
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u3001-\u303f\u3099-\u30ff\uff61-\uff9f"
)
_SEPARATOR = r"\s\u200b"  # The zero-width space separates words in Khmer, Thai and Burmese.
UNSPACED_CHARACTER = regex.compile(f"[{_UNSPACED}]")
_SPACED_WORD = regex.compile(rf"(?:[^\P{{L}}{_UNSPACED}]\p{{M}}*)+")
_TOKEN_PATTERNS = {
    "char": regex.compile(f"([{_SEPARATOR}]*)([^{_SEPARATOR}])"),
    "mixed": regex.compile(f"([{_SEPARATOR}]*)([{_UNSPACED}]|[^{_UNSPACED}{_SEPARATOR}]+)"),
}


@lru_cache(1 << 16)
def _fold_case(token: str, language: str | None) -> str:
    """Simple case folding. Full folding (`str.casefold`) would equate different words, such as Maßen and Massen."""
    return canonical(lower_case(token, language).replace("ς", "σ"))


@dataclass(frozen=True)
class Metric:
    """`mixed` has a token for each character of an unspaced script, and for each word of any other script."""

    unit: Unit = "word"
    language: str | None = None
    case_sensitive: bool = False
    counts_spaces: bool = False  # Only for the unit `char`.

    @property
    def character_metric(self) -> Self:
        """The CER that is reported beside this metric. Spaces count only where they delimit the scoring unit."""
        return replace(self, unit="char", counts_spaces=self.unit == "word")

    def split_with_separators(self, text: str) -> list[tuple[str, str]]:
        """Each token of `text` as (the separator before it, the token)."""
        if self.unit == "word":
            return [(" ", word) for word in text.split()]
        return _TOKEN_PATTERNS[self.unit].findall(text)

    def split_text(self, text: str) -> list[str]:
        if self.unit == "word":
            return text.split()
        if self.counts_spaces:
            return list(" ".join(text.split()))
        return [token for _, token in self.split_with_separators(text)]

    def fold_case(self, token: str) -> str:
        return token if self.case_sensitive else _fold_case(token, self.language)


WORD_METRIC = Metric()


def detect_unit(texts: Iterable[str]) -> Unit:
    """`word` or `char` if at least 95% of the tokens are of spaced or of unspaced scripts, and otherwise `mixed`."""
    character_count = word_count = 0
    for text in texts:
        character_count += len(UNSPACED_CHARACTER.findall(text))
        word_count += len(_SPACED_WORD.findall(text))
    if min(character_count, word_count) > _MAX_MINORITY_FRACTION * (character_count + word_count):
        return "mixed"
    return "char" if character_count > word_count else "word"


def resolve_metric(unit: UnitOption, language: str | None, case_sensitive: bool, texts: Iterable[str]) -> Metric:
    """`texts` are read only if `unit` is `auto`."""
    language = parse_language(language) if language else None
    return Metric(detect_unit(texts) if unit == "auto" else unit, language, case_sensitive)


def check_length(utterance_id: str, text: str) -> None:
    if len(text) <= 2 * MAX_WORDS:
        return
    for count, limit, name in ((len(text.split()), MAX_WORDS, "words"), (len(text), MAX_CHARACTERS, "characters")):
        if count > limit:
            raise UserError(
                f"{utterance_id} has {count:,} {name}, over the limit of {limit:,} an utterance: split it into segments"
            )
