"""A transcript as lines of Kaldi text, JSON Lines, CTM or trn."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING
from urllib.parse import quote

if TYPE_CHECKING:
    from espnet_ext.inference.speech2text import Transcript

# sclite skips a line that starts with ;; or **, drops the words after a {, and takes the id from the last (.
_TRN_TEXT_MARKUP = re.compile(r"^;(?=;)|^\*(?=\*)|\{")
_TRN_ID_MARKUP = re.compile(r"[()]")


def _percent_encode(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: quote(match[0]), text)


def _kaldi(key: str, transcript: "Transcript") -> Iterator[str]:
    yield f"{key} {transcript.text}".rstrip()


def _trn(key: str, transcript: "Transcript") -> Iterator[str]:
    yield f"{_percent_encode(_TRN_TEXT_MARKUP, transcript.text)} ({_percent_encode(_TRN_ID_MARKUP, key)})".lstrip()


def _jsonl(key: str, transcript: "Transcript") -> Iterator[str]:
    whole = {"id": key, "text": transcript.text, "words": transcript.words, "confidences": transcript.confidences}
    yield json.dumps(whole | asdict(transcript), ensure_ascii=False)


def _ctm(key: str, transcript: "Transcript") -> Iterator[str]:
    """The decoder gives no word times, so a segment's time is shared out by the words' lengths."""
    if not transcript.words:
        yield f";; {key} has no words"
    for segment in transcript.segments:
        start, letters = segment.start, sum(len(word) + 1 for word in segment.words)
        for word, confidence in zip(segment.words, segment.confidences, strict=True):
            seconds = (segment.end - segment.start) * (len(word) + 1) / letters
            yield f"{key} 1 {start:.3f} {seconds:.3f} {word} {confidence:.6f}"
            start += seconds


FORMATS: dict[str, Callable[[str, "Transcript"], Iterator[str]]] = {
    "text": _kaldi,
    "jsonl": _jsonl,
    "ctm": _ctm,
    "trn": _trn,
}
