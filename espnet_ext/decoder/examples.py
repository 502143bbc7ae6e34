"""What the decoder trains on: tokenized sets, and their batches in each epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from espnet_ext.data.sequences import Ints, Sequences
from espnet_ext.data.table import read_lines
from espnet_ext.decoder.options import TrainOptions
from espnet_ext.decoder.text import TextCodec
from espnet_ext.views.sampler import SamplerName, sample_pairs
from espnet_ext.views.view import Prompt, View, Vocabulary, is_tag, streams_in

_TEXTS_AT_ONCE = 10_000
_NON_SPEECH_SHARE = 0.2


class Heard(NamedTuple):
    """An utterance's tokens in each stream."""

    tokens: Mapping[str, Ints]
    seconds: float


class Example(NamedTuple):
    prompt: Prompt
    text: Ints

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.text)


@dataclass(frozen=True)
class SetFiles:
    """One set's checked tables and the tokens of each stream, all sorted by id.

    Each of `noisy` has the same utterances, perturbed. `non_speech` has sounds without words.
    """

    text: Path
    utt2dur: Path
    tokens: Mapping[str, Path]
    noisy: Sequence[Mapping[str, Path]] = ()
    non_speech: Mapping[str, Path] = field(default_factory=dict)

    @staticmethod
    def column(table: Path) -> list[str]:
        return [line.rstrip("\n").partition(" ")[2] for line in read_lines(table)]


class TokenizedSet:
    def __init__(self, files: SetFiles, codec: TextCodec) -> None:
        self.streams, self.non_speech, *noisy = (
            {name: Sequences(directory) for name, directory in own.items()}
            for own in (files.tokens, files.non_speech, *files.noisy)
        )
        self.copies = [self.streams, *noisy]
        self.ids = next(iter(self.streams.values())).ids
        self.seconds = np.array(files.column(files.utt2dur), float)
        texts, values, lengths = files.column(files.text), [], [0]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            encoded = codec.encode(texts[start : start + _TEXTS_AT_ONCE])
            values.append(np.fromiter(chain.from_iterable(encoded), np.int32))
            lengths.extend(map(len, encoded))
        self.text_values, self.text_offsets = np.concatenate(values), np.cumsum(lengths)
        self.text_lengths = np.diff(self.text_offsets)

    def unusable(self, views: Sequence[View], options: TrainOptions, context: int) -> dict[int, str]:
        """Utterances that are not trained on, each with its reason."""
        one = np.ones(len(self.ids), int)
        lengths = [sum(one if is_tag(p) else c[p].lengths for p in view) for view in views for c in self.copies]
        tests = {
            f"longer than the LLM's context of {context} tokens": np.array(lengths).max(0) + self.text_lengths
            >= context,
            f"shorter than train.min_seconds ({options.min_seconds:g})": self.seconds < options.min_seconds,
            f"longer than train.max_seconds ({options.max_seconds:g})": self.seconds > options.max_seconds,
        }
        return {index: reason for reason, failed in tests.items() for index in np.flatnonzero(failed).tolist()}

    def text(self, index: int) -> Ints:
        return self.text_values[self.text_offsets[index] : self.text_offsets[index + 1]]


@dataclass(frozen=True)
class Batches:
    """The same batches on every rank, of which each takes its share. Packing makes sorting by length needless."""

    corpus: TokenizedSet
    usable: Ints
    views: Sequence[View]
    vocabulary: Vocabulary
    sampler: SamplerName
    batch_size: int
    seed: int
    token_dropout: float

    def of_epoch(self, epoch: int) -> "Epoch":
        return Epoch(self, epoch, sample_pairs(self.sampler, len(self.usable), len(self.views), self.seed, epoch))


@dataclass(frozen=True)
class Epoch:
    batches: Batches
    number: int
    pairs: Ints

    def __len__(self) -> int:
        return -(-len(self.pairs) // self.batches.batch_size)

    def __getitem__(self, step: int) -> list[Example]:
        if step >= len(self):
            raise IndexError(step)
        source, size, corpus = self.batches, self.batches.batch_size, self.batches.corpus
        random, examples = np.random.default_rng([source.seed, self.number, step]), []

        def example(view: View, streams: Mapping[str, Sequences], index: int, text: Ints) -> Example:
            whole = {name: streams[name][index] for name in streams_in([view])}
            kept = {name: tokens[random.random(len(tokens)) >= source.token_dropout] for name, tokens in whole.items()}
            return Example(source.vocabulary.render(view, kept), text)

        for utterance, choice in self.pairs[step * size : (step + 1) * size]:
            index, view = source.usable[utterance], source.views[choice]
            examples.append(
                example(view, corpus.copies[random.integers(len(corpus.copies))], index, corpus.text(index))
            )
            if view and corpus.non_speech and random.random() < _NON_SPEECH_SHARE:
                sound = int(random.integers(len(next(iter(corpus.non_speech.values())))))
                examples.append(example(view, corpus.non_speech, sound, corpus.text_values[:0]))
        return examples
