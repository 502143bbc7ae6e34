"""The contract of a tokenizer, as checks that its author can run."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rapidfuzz.distance import Levenshtein

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.data.audio import SAMPLE_RATE, Wave
from espnet_ext.tokenizers import registry
from espnet_ext.tokenizers.base import Corpus, Tokenizer
from espnet_ext.tokenizers.batching import tokenize_batch
from espnet_ext.tokenizers.encoders.pool import EncoderPool

_TRIED, _MAX_CHANGED_FRACTION = 8, 0.01
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def _require(holds: bool, promise: str) -> str:
    if not holds:
        raise UserError(f"failed: {promise}")
    return promise


def _is_pickled(file: Path) -> bool:
    content = file.read_bytes() if file.suffix != ".safetensors" else b""
    return content.startswith(_PICKLE_STARTS) or (content.startswith(b"PK") and b"data.pkl" in content)


def check_conformance(name: str, conf: Any, corpus: Corpus) -> Iterator[str]:
    """Yields each promise that holds, and raises at the first that doesn't."""
    kind, compute = registry.tokenizer_class(name), Compute.choose("cpu", "fp32")
    waves = [utterance.load() for utterance in corpus.utterances[:_TRIED]]

    def fitted(directory: Path) -> Path:
        directory.mkdir()
        tokenizer = kind(kind.Config.parse(conf, "--conf"), EncoderPool(compute))
        tokenizer.fit(corpus, directory)
        registry.describe_tokenizer(name, tokenizer, directory)
        return directory

    def units(tokenizer: Tokenizer, inputs: Sequence[Wave]) -> list[list[int]]:
        return list(compute.map(lambda wave: registry.checked_units(tokenizer, wave).tolist(), inputs))

    with tempfile.TemporaryDirectory() as scratch:
        moved = fitted(Path(scratch, "first")).rename(Path(scratch, "moved"))
        yield _require(not any(_is_pickled(file) for file in moved.rglob("*") if file.is_file()), "it stores no pickle")
        tokenizer, originals = registry.load_tokenizer(moved, EncoderPool(compute)), [wave.copy() for wave in waves]
        first = units(tokenizer, waves)
        yield _require(
            len({unit for row in first for unit in row}) > 1, "after a move it loads, and gives varied units"
        )
        yield _require(all(map(np.array_equal, waves, originals)), "it leaves the waveform as it is")
        yield _require(
            units(tokenizer, waves[::-1])[::-1] == first, "an utterance's units don't depend on what came before"
        )
        if kind.encode_batch is not Tokenizer.encode_batch:
            with torch.inference_mode():
                batched = [row.tolist() for (row,) in tokenize_batch([tokenizer], waves)]
            # Rounding may move a frame that lies between two clusters.
            changed = sum(map(Levenshtein.distance, batched, first)) / sum(map(len, first))
            yield _require(changed <= _MAX_CHANGED_FRACTION, "encode_batch gives the units of encode")
        units(tokenizer, [np.zeros(SAMPLE_RATE, np.float32), waves[0][:100]])
        yield "it takes silence and a very short clip"
        vectors = tokenizer.unit_vectors()
        yield _require(
            vectors is None or (vectors.ndim, len(vectors)) == (2, tokenizer.n_units), "it has a vector a unit, or none"
        )
        again = registry.load_tokenizer(fitted(Path(scratch, "second")), EncoderPool(compute))
        yield _require(units(again, waves) == first, "the same seed gives the same tokenizer")
