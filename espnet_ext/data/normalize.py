"""Text normalization that keeps the meaning of a transcript in any script."""

import re
import unicodedata

from espnet_ext.common.errors import UserError
from espnet_ext.data.table import tidy

_LANGUAGE_CODES = {"tur": "tr", "turkish": "tr", "aze": "az", "azerbaijani": "az", "eng": "en", "english": "en"}
_LANGUAGE_CODES |= {"fin": "fi", "swe": "sv"}
_TURKIC_LANGUAGES = ("tr", "az", "crh", "gag")
_COLON_SUFFIX_LANGUAGES = ("fi", "sv")
TURKIC_LETTER = re.compile("[ıİğĞ]")

_EVENTS = (
    "applause|breath|cough(?:s|ing)?|crosstalk|inaudible|laugh(?:s|ing|ter)?|music|noise|pause|sighs?|silence"
    "|unintelligible"
)
_TAG = re.compile(
    r"\[[^\[\]]*\]|［[^［］]*］|【[^【】]*】|\{[^{}]*\}"
    r"|(?<!<)<(?![\s\d=-])[^<>]*(?<![\s-])>(?!\d)"  # Not a comparison, an arrow or <<a quotation>>.
    r"|(?<!\S)(?:!(?:[A-Z]{2,}|sil)|\+\+\w+\+\+)(?!\S)"  # Kaldi's !SIL and Sphinx's ++NOISE++.
    rf"|(?i:\((?:{_EVENTS})\)|\*(?:{_EVENTS})\*)"
)
# "[T]he" and "walk[ed]": an editor's letters are part of the word.
_BRACKETED_LETTERS = re.compile(r"(?<=[A-Za-z])\[([a-z]{1,2})\]|\[([A-Za-z])\](?=[a-z])")

# Soft hyphens, direction marks and Armenian's intonation marks stand inside words, and are not part of the spelling.
_DELETED = "\u00ad\u2060\ufeff\u055b\u055c\u055e"
_DELETED += "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
_TRANSLATIONS = str.maketrans(
    dict.fromkeys(_DELETED)
    | dict.fromkeys("\u2018\u2019\uff07", "'")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\uff0d", "-")
)
_HEBREW_QUOTE = re.compile('(?<=[א-ת])"(?=[א-ת])')  # Keyboards have no gershayim.
_MODIFIER_APOSTROPHE = re.compile(r"(?<=\w)\u02bc(?=\w)")
_PUNCTUATION_CANDIDATE = re.compile(r"[^\w ]|_")
_SPOKEN_SIGNS = "%&@#％＆＠＃٪‰‱؉§′″"
_WORD_MARKS = "'·‧״՚་*"
_GERESH = "׳"
_DECIMAL_MARKS = ".,٫．"
_NUMBER_MARKS = _DECIMAL_MARKS + ":/-٬：／"


def parse_language(name: str) -> str:
    """The lower-case language subtag of a code such as "tr", "tur" or "tr-TR"."""
    subtag = re.split("[-_]", name.strip().lower())[0]
    code = _LANGUAGE_CODES.get(subtag, subtag)
    if not re.fullmatch("[a-z]{2,3}", code):
        raise UserError(f"the language '{name}' must be an ISO 639 code, such as en, tr or zh")
    return code


def lower_case(text: str, language: str | None = None) -> str:
    """Unicode lower case, in which I is the capital of ı if `language` is Turkic."""
    if language and parse_language(language) in _TURKIC_LANGUAGES:
        text = text.replace("I", "ı")
    return text.replace("İ", "i").lower()


def split_tags(text: str) -> tuple[str, list[str]]:
    """The text without its annotation tags, such as [noise] and <unk>, and those tags."""
    text = _BRACKETED_LETTERS.sub(r"\1\2", text)
    return _TAG.sub(" ", text), _TAG.findall(text)


def _is_word_character(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _can_precede_number(character: str) -> bool:
    """Whether a sign or a decimal mark after `character` starts a number, as it doesn't in "covid-19" or "so...5"."""
    is_unspaced_script = unicodedata.name(character, "").startswith(
        ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
    )
    return is_unspaced_script or not (_is_word_character(character) or character in ".-%")


def _is_meaningful(text: str, index: int, language: str | None) -> bool:
    """Whether the punctuation at `index` is part of a word or a number. `text` is padded with spaces."""
    before, mark, after, second_after = list(text[index - 1 : index + 3])
    if mark in _SPOKEN_SIGNS or (mark in _NUMBER_MARKS and before.isdigit() and after.isdigit()):
        return True
    if mark == "-":
        is_exponent = before in "eE" and text[index - 2].isdigit()
        has_prefix = after in _DECIMAL_MARKS or unicodedata.category(after) == "Sc"
        starts_number = after.isdigit() or (has_prefix and second_after.isdigit())
        return starts_number and (is_exponent or _can_precede_number(before))
    if mark in _DECIMAL_MARKS:
        is_list_comma = mark == "," and before not in " -+−"
        return after.isdigit() and not is_list_comma and (before == "-" or _can_precede_number(before))
    if mark == ":":  # EU:n, S:t, 5:e
        is_abbreviation = before.isupper() or before.isdigit()
        return after.islower() and (is_abbreviation or (before.islower() and language in _COLON_SUFFIX_LANGUAGES))
    return _is_word_character(before) and (mark == _GERESH or (mark in _WORD_MARKS and _is_word_character(after)))


def normalize(text: str, language: str | None = None) -> str:
    """NFC and lower case, without tags, and with a space for punctuation that is not part of a word or a number.

    Without `language`, a word that has a letter of the Turkic alphabets takes their casing.
    """
    language = parse_language(language) if language else None
    text = split_tags(tidy(text.translate(_TRANSLATIONS)))[0]
    text = _MODIFIER_APOSTROPHE.sub("'", _HEBREW_QUOTE.sub("\u05f4", text))
    padded = f"  {text}  "

    def replace_punctuation(match: re.Match[str]) -> str:
        is_punctuation = unicodedata.category(match[0]).startswith(("P", "Cc"))
        return " " if is_punctuation and not _is_meaningful(padded, match.start(), language) else match[0]

    words = _PUNCTUATION_CANDIDATE.sub(replace_punctuation, padded).split()
    return tidy(
        " ".join(lower_case(word, language or ("tr" if TURKIC_LETTER.search(word) else None)) for word in words)
    )
