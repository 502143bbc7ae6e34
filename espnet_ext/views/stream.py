"""A stream: the units of one or more tokenizers, de-duplicated, zipped and BPE-encoded."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import sentencepiece
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import read_versioned, write_json, write_lines
from espnet_ext.common.options import Options
from espnet_ext.common.parallel import cores
from espnet_ext.data.sequences import Ints, Sequences, write_sequences
from espnet_ext.data.table import read_lines

FORMAT = 1
_FIRST_CHARACTER = 0x20000  # Followed by more than enough code points with no space or control among them.
_TRAINING_LINE = 1000
_VECTOR_WIDTH = 256
_UTTERANCES_AT_ONCE = 2000


class BpeOptions(Options):
    pieces: int = Field(default=6000, ge=2, le=65536)
    sample_units: PositiveInt = 10_000_000


def deduplicate(units: Ints) -> Ints:
    return units[np.diff(units.astype(np.int64), prepend=-1) != 0]


def count_atoms(inventories: Sequence[int]) -> int:
    return max(inventories) + max(inventories[1:], default=0)


def to_atoms(sources: Sequence[Ints], inventories: Sequence[int]) -> Ints:
    """What BPE reads. For one source, its de-duplicated units.

    For several, the paper's joined symbols, spelt unit by unit: millions of pairs can't each be a piece.
    A unit that continues a symbol is offset, which keeps the symbols' boundaries.
    """
    runs = [deduplicate(source) for source in sources]
    if len(runs) == 1:
        return runs[0]
    grid = np.full((max(map(len, runs)), len(runs)), -1)
    for column, run in enumerate(runs):
        grid[: len(run), column] = run
    present = grid >= 0
    return (grid + max(inventories) * (present.cumsum(1) > 1))[present]


def _to_text(atoms: Ints) -> str:
    return (atoms.astype("<u4") + _FIRST_CHARACTER).tobytes().decode("utf-32-le")


def train_stream(
    utterances: Iterable[Sequence[Ints]], inventories: Sequence[int], options: BpeOptions, directory: Path
) -> None:
    """Learns from the first `sample_units` of `utterances`. Little data may give fewer pieces than asked for."""
    atoms = count_atoms(inventories)
    if options.pieces < atoms:
        raise UserError(f"bpe.pieces is {options.pieces}, but the stream has {atoms} units that each need a piece")

    def lines() -> Iterator[str]:
        yield from _to_text(np.arange(atoms))  # A unit unseen in training still needs its piece.
        lacking = options.sample_units
        for sources in utterances:
            text = _to_text(to_atoms(sources, inventories))
            yield from (text[start : start + _TRAINING_LINE] for start in range(0, len(text), _TRAINING_LINE))
            if (lacking := lacking - len(text)) <= 0:
                return

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines(),
        model_writer=model,
        model_type="bpe",
        vocab_size=options.pieces + 1,  # SentencePiece insists on an unknown piece, which is never used.
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars=_to_text(np.arange(atoms)),
        max_sentence_length=4 * _TRAINING_LINE + 1,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        split_by_unicode_script=False,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    pieces = ModelProto.FromString(model.getvalue()).pieces[1:]
    write_lines(directory / "pieces.txt", (" ".join(str(ord(c) - _FIRST_CHARACTER) for c in p.piece) for p in pieces))
    write_json(directory / "stream.json", {"format": FORMAT, "inventories": list(inventories)})


class Stream:
    """Its pieces are stored as plain text, one a line, in the order of their merges."""

    def __init__(self, directory: Path) -> None:
        self.inventories: list[int] = read_versioned(directory / "stream.json", FORMAT)["inventories"]
        self.pieces = [list(map(int, line.split())) for line in read_lines(directory / "pieces.txt")]
        self.size = len(self.pieces)
        model = ModelProto()
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.normalizer_spec.add_dummy_prefix = False
        model.pieces.add(piece="<unk>", type=ModelProto.SentencePiece.UNKNOWN)
        for rank, atoms in enumerate(self.pieces):
            model.pieces.add(piece="".join(chr(_FIRST_CHARACTER + atom) for atom in atoms), score=-rank)
        self._bpe = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())

    def encode(self, utterances: Sequence[Sequence[Ints]]) -> list[Ints]:
        """Tokens of each utterance, from the frame-level units of each of its sources."""
        texts = [_to_text(to_atoms(sources, self.inventories)) for sources in utterances]
        encoded = self._bpe.encode(texts, num_threads=min(cores(), len(texts)))
        if any(0 in pieces for pieces in encoded):
            raise UserError("a unit is outside this stream's inventory: the tokenizer does not match the BPE model")
        return [np.array(pieces, np.int32) - 1 for pieces in encoded]

    def write_tokens(self, sources: Sequence[Sequences], directory: Path) -> None:
        def tokens() -> Iterator[Ints]:
            utterances = zip(*sources, strict=True)
            while batch := list(islice(utterances, _UTTERANCES_AT_ONCE)):
                yield from self.encode(batch)

        write_sequences(directory, zip(sources[0].ids, tokens(), strict=True), self.size)

    def token_vectors(self, unit_vectors: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """Each token's first, mean and last standardised unit vector, reduced by PCA to unit mean square."""
        standardised = [_reduced((v - v.mean(0)) / (v.std(0) + 1e-8)) for v in unit_vectors]
        atoms = np.zeros((count_atoms(self.inventories), len(standardised), _VECTOR_WIDTH), np.float32)
        for source, vectors in enumerate(standardised):
            first = max(self.inventories) if source else 0
            atoms[first : first + len(vectors), source] = vectors
        spelt = (atoms[piece].reshape(len(piece), -1) for piece in self.pieces)
        return _reduced(np.stack([np.concatenate([rows[0], rows.mean(0), rows[-1]]) for rows in spelt]))


def _reduced(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    centred = vectors - vectors.mean(0)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :_VECTOR_WIDTH]
    reduced = np.pad(centred @ axes, [(0, 0), (0, _VECTOR_WIDTH - axes.shape[1])])
    scaled: NDArray[np.float32] = reduced / (np.sqrt(np.square(reduced).mean()) + 1e-8)
    return scaled
