"""Streams, views and samplers, with examples worked out from section IV of the paper."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from espnet_ext.common.errors import UserError
from espnet_ext.recipe.config import Config
from espnet_ext.recipe.methods import Experiment
from espnet_ext.views.sampler import sample_pairs
from espnet_ext.views.stream import BpeOptions, Stream, deduplicate, to_atoms, train_stream
from espnet_ext.views.view import Vocabulary


def experiment(method, of):
    encoders = {name: {"upstream": name, "layer": 1} for name in "hwm"}
    return Experiment(Config.parse({"encoders": encoders, "systems": {"s": {"method": method, "of": list(of)}}}, ""))


def rendered(method, of):
    """Each training view of an utterance whose streams are h = 1 2, w = 0 and m = 2, by name."""
    views = experiment(method, of).systems["s"].training_views
    vocabulary = Vocabulary.of(views, dict.fromkeys("hwm", 3))
    names = [block if size == 1 else f"{block}{n}" for block, size in vocabulary.blocks.items() for n in range(size)]
    tokens = {"h": np.array([1, 2]), "w": np.array([0]), "m": np.array([2])}
    prompts = [[names[index] for index in vocabulary.render(view, tokens).ids] for view in views]
    assert {prompt[-1] for prompt in prompts} == {"<|transcribe|>"}
    return [" ".join(prompt[:-1]) for prompt in prompts]


@pytest.mark.parametrize(
    ("method", "of", "wanted"),
    [
        ("single", "h", ["h1 h2"]),
        ("repeat", "h", ["h1 h2"] * 3),
        ("multi_view", "hwm", ["<h> h1 h2", "<w> w0", "<m> m2"]),
        ("split", "hw", ["<h> h1 h2", "<w> w0"]),
        ("tag_fusion", "hw", ["<h> h1 h2 </h> <w> w0 </w>"]),
        ("tag_fusion", "mhw", ["<m> m2 </m> <h> h1 h2 </h> <w> w0 </w>"]),
        ("pipe_fusion", "wh", ["w0 <pipe> h1 h2"]),
        ("pipe_fusion", "hwm", ["h1 h2 <pipe> w0 <pipe> m2"]),
    ],
)
def test_each_method_writes_the_papers_sequence(method, of, wanted):
    assert rendered(method, of) == wanted


def test_early_fusion_has_one_codebook_and_string_fusion_one_bpe():
    early, string = experiment("early_fusion", "wh"), experiment("string_fusion", "wh")
    assert [[e["upstream"] for e in plan.conf["encoders"]] for plan in early.tokenizers.values()] == [["w", "h"]]
    assert [plan.tokenizers for plan in string.streams.values()] == [["w", "h"]]


@pytest.mark.parametrize(
    ("sources", "symbols"),
    [
        ([[12, 12, 7, 1999], [345, 0, 0]], "00120345 00070000 1999"),
        ([[5], [6, 6, 7, 8]], "00050006 0007 0008"),
        ([[1, 2, 3], [4], [5, 5, 6]], "000100040005 00020006 0003"),
    ],
)
def test_string_fusion_deduplicates_then_pairs_then_appends(sources, symbols):
    atoms = to_atoms([np.array(source) for source in sources], [2000] * len(sources))
    assert "".join(f"{atom - 2000:04d}" if atom >= 2000 else f" {atom:04d}" for atom in atoms).strip() == symbols


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    """Trained on lines past SentencePiece's default limit, in which most units never occur."""
    folder, random = tmp_path_factory.mktemp("stream"), np.random.default_rng(0)
    train_stream([[random.integers(0, 12, 3000)] for _ in range(5)], [2000], BpeOptions(pieces=2200), folder)
    return Stream(folder)


@given(st.lists(st.integers(0, 11) | st.integers(0, 1999)))
def test_every_unit_round_trips(stream, units):
    (tokens,) = stream.encode([[np.array(units, int)]])
    assert [unit for token in tokens for unit in stream.pieces[token]] == deduplicate(np.array(units, int)).tolist()


def test_bpe_learns_from_long_lines(stream):
    (tokens,) = stream.encode([[np.random.default_rng(1).integers(0, 12, 3000)]])
    assert stream.size == 2200
    assert len(tokens) < 1600


def test_bpe_needs_a_piece_for_each_unit(tmp_path):
    with pytest.raises(UserError, match="4000 units"):
        train_stream([], [2000, 2000, 2000], BpeOptions(pieces=3000), tmp_path)


def test_token_vectors_are_near_for_near_centroids(tmp_path):
    train_stream([[np.arange(6)]], [6], BpeOptions(pieces=6), tmp_path)
    stream, centroids = Stream(tmp_path), np.random.default_rng(0).normal(size=(6, 9)).astype(np.float32)
    centroids[4] = centroids[1] + 0.01
    vectors = stream.token_vectors([centroids])[[stream.pieces.index([unit]) for unit in range(6)]]
    assert np.linalg.norm(vectors - vectors[1], axis=1).argsort()[:2].tolist() == [1, 4]


@given(st.integers(1, 50), st.integers(1, 4), st.integers(0, 9))
def test_samplers_keep_their_budgets_in_every_epoch(utterances, views, seed):
    def pairs(name, epoch=1):
        return sorted(map(tuple, sample_pairs(name, utterances, views, seed, epoch).tolist()))

    assert pairs("all") == [(u, v) for u in range(utterances) for v in range(views)]
    chosen = sorted({u for u, _ in pairs("same")})
    assert pairs("same") == [(u, v) for u in chosen for v in range(views)] == pairs("same", 2)
    assert utterances <= len(pairs("same")) < utterances + views
    assert [u for u, _ in pairs("split")] == list(range(utterances))
    assert pairs("split") == pairs("split", 2)
    assert max(Counter(v for _, v in pairs("split")).values()) == -(-utterances // views)


def test_each_epoch_has_its_own_order():
    assert not np.array_equal(sample_pairs("all", 20, 3, 0, 1), sample_pairs("all", 20, 3, 0, 2))
