"""The confusion network and the search through it, against exhaustive enumeration."""

import json
import math
from collections import defaultdict
from itertools import groupby, product

import numpy as np
import pytest
import soundfile
import torch
from commands import cli
from hypothesis import given
from hypothesis import strategies as st
from test_search import stored

from espnet_ext.decoder.backbone import EnsembleDecodingState
from espnet_ext.decoder.best_path import compute_blank_margin, ctc_greedy_search
from espnet_ext.decoder.confusion_network import build_confusion_network
from espnet_ext.decoder.network_search import rescore_confusion_networks

SPACE, A, B, C = 1, 2, 3, 4


def frames(*rows):
    """Each row is a sure label, or a mapping of labels to probabilities."""
    scores = torch.full((len(rows), 5), 1e-9)
    for place, row in enumerate(rows):
        for label, probability in (row if isinstance(row, dict) else {row: 1}).items():
            scores[place, label] = probability
    return scores.log().numpy()


def slots(*streams, boundary=SPACE, nbest=16):
    is_boundary = np.arange(streams[0].shape[1]) == boundary
    return build_confusion_network(streams, list(map(ctc_greedy_search, streams)), is_boundary, nbest)


def compute_margin(streams):
    return compute_blank_margin(streams, list(map(ctc_greedy_search, streams)))


@given(st.integers(0, 10_000), st.integers(1, 5))
def test_one_slot_holds_the_exact_probabilities_of_all_paths(seed, length):
    scores = torch.randn(length, 3, generator=torch.Generator().manual_seed(seed)).mul(0.5).log_softmax(1)
    exact = defaultdict(float)
    for path in product(range(3), repeat=length):
        exact[tuple(label for label, _ in groupby(path) if label)] += math.exp(scores[range(length), path].sum())
    (slot,) = slots(scores.numpy(), boundary=None, nbest=100)
    assert slot == pytest.approx({labels: math.log(p / max(exact.values())) for labels, p in exact.items()}, abs=1e-4)


@given(st.integers(0, 10_000), st.sampled_from([1, 4, 16]))
def test_a_pruned_slot_is_scored_as_by_ctc_loss_even_where_probabilities_underflow(seed, nbest):
    log_probs = torch.randn(600, 8, generator=torch.Generator().manual_seed(seed)).mul(2).log_softmax(1)
    (slot,) = slots(log_probs.numpy(), boundary=None, nbest=nbest)
    sizes = [600] * len(slot), list(map(len, slot))
    labels, repeated = torch.tensor(sum(slot, ())), log_probs.double()[:, None].expand(-1, len(slot), -1)
    losses = torch.nn.functional.ctc_loss(repeated, labels, *sizes, reduction="none")
    assert len(slot) == nbest
    assert list(slot.values()) == pytest.approx((losses.min() - losses).tolist(), abs=1e-3)


def test_it_is_cut_only_at_sure_spaces():
    found = slots(frames(A, SPACE, {B: 0.6, C: 0.4}, {SPACE: 0.7, 0: 0.3}, A))
    assert [list(slot) for slot in found] == [[(A, SPACE)], [(B, SPACE, A), (C, SPACE, A), (B, A), (C, A)]]


def test_views_with_other_frames_mend_each_others_mistakes():
    first = frames({A: 0.4, B: 0.6}, C, SPACE, C, {A: 0.9, B: 0.1})
    second = frames(0, {A: 0.9, B: 0.1}, 0, C, C, SPACE, 0, C, {A: 0.4, B: 0.6}, 0)
    joint = slots(first, second)
    assert [next(iter(slot)) for slot in joint] == [(A, C, SPACE), (C, A)]
    assert joint[0][B, C, SPACE] == pytest.approx(math.log(0.06 / 0.36) / 2, abs=1e-4)


def test_a_view_too_short_for_the_words_does_not_erase_them():
    words = frames(A, B, SPACE, C, A)
    assert next(iter(slots(words, words, frames(0))[0])) == (A, B, SPACE, C, A)
    assert slots(frames()) == [{(): 0}]


def test_evidence_is_the_mean_margin_of_a_symbol_over_the_blank():
    assert compute_margin(
        [frames(0, {A: 0.8, 0: 0.2}, {A: 0.8, 0: 0.2}, 0), frames({B: 0.8, 0: 0.2})]
    ) == pytest.approx(1.5 * math.log(4))
    assert compute_margin([frames(0, 0)]) == 0


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("views", [1, 2])
@torch.inference_mode()
def test_the_search_finds_the_best_of_all_paths(llms, tmp_path, family, views):
    decoder, reference = stored(llms[family], tmp_path, lora_targets=["c_attn" if family == "gpt2" else "v_proj"])
    ids, end, random = torch.tensor(decoder.output_ids), decoder.codec.end, np.random.default_rng(0)

    def slot():
        return {tuple(random.choice(ids[:3], random.integers(3)).tolist()): random.normal() for _ in range(3)}

    def total(prompts, path):
        tokens = torch.tensor([*(token for rival, _ in path for token in rival), end])
        scores = []
        for prompt in prompts:
            x = torch.cat([prompt, reference.get_input_embeddings()(tokens[:-1])])
            logits = reference(inputs_embeds=x[None]).logits[0, len(prompt) - 1 :, ids].log_softmax(1)
            scores.append(logits)
        mean = torch.stack(scores).mean(0).log_softmax(1)[range(len(tokens)), torch.searchsorted(ids, tokens)].sum()
        return sum(score for _, score in path) + 0.4 * float(mean), tokens[:-1].tolist()

    lattices = [[slot() for _ in range(count)] for count in (3, 0, 2, 3)]
    prompts = [[torch.randn(2 + view, 64) for view in range(views)] for _ in lattices]
    members = [
        decoder.backbone.prefill(torch.cat(own), [len(one) for one in own], 27) for own in zip(*prompts, strict=True)
    ]
    found = rescore_confusion_networks(
        EnsembleDecodingState(members), lattices, ids.numpy(), end, 27, 0.4, decoder.backbone.compute
    )
    for lattice, own, best in zip(lattices, prompts, found, strict=True):
        score, tokens = max(total(own, path) for path in product(*(slot.items() for slot in lattice)))
        assert best.tokens == tokens
        assert best.score + sum(max(slot.values()) for slot in lattice) == pytest.approx(score, abs=1e-3)
        assert all(share <= 0 for share in best.log_probabilities)


def test_a_recipe_searches_jointly_learns_silence_and_packs_it(recipe, tmp_path):
    settings = ["search.ctc_weight=0.6", "decoder.draft.in_prompt=false", "train.epochs=2"]
    recipe.run(*settings)
    assert recipe.measure_wer("joint") < 30
    built = recipe.run(*settings, "augment={noisy_copies: 1, non_speech: 40}")
    assert {"dump/units/a/train@noisy1", "dump/tokens/c/@non_speech40", "exp/multiview/train"} <= built
    assert not [name for name in built if "tokenizers" in name or name.endswith("units/a/train")]
    index = json.loads((recipe.pack / "pack.json").read_text())
    on_dev = {
        view: row["wer"] for (_, view, name), row in recipe.results().items() if name == "dev" and view != "oracle"
    }
    assert on_dev[index["default_view"]] == min(on_dev.values())
    heard = cli("transcribe", recipe.pack, recipe.folder / "data/test", "--view", "joint").ok
    assert heard == (recipe.exp / "multiview/decode/joint/test/text").read_text()
    soundfile.write(tmp_path / "hiss.wav", np.random.default_rng(1).normal(0, 0.05, 32000), 16000)
    assert cli("transcribe", recipe.pack, tmp_path / "hiss.wav", "--view", "joint").ok == "hiss\n"
    recipe.run(*settings, "augment={noisy_copies: 1, non_speech: 40}", "search.min_evidence=1000")
    assert recipe.results()["multiview", "joint", "test"]["del"] == 22


def test_a_model_packed_by_the_first_release_gives_the_same_words(built, recipe):
    from espnet_ext.common.files import file_digest

    facts, index = (json.loads((recipe.pack / name).read_text()) for name in ("decoder/decoder.json", "pack.json"))
    del (
        facts["options"]["draft"]["in_prompt"],
        facts["options"]["draft"]["batch_size"],
        facts["options"]["draft"]["outputs"],
        index["noise_heard"],
        index["min_evidence"],
        index["scoring"],
    )
    index["search"] = {
        k: v for k, v in index["search"].items() if k in ("beams", "repetition_penalty", "length_penalty")
    }
    (recipe.pack / "decoder/decoder.json").write_text(json.dumps(facts | {"format": 1}))
    index["files"]["decoder/decoder.json"] = file_digest(recipe.pack / "decoder/decoder.json")
    (recipe.pack / "pack.json").write_text(json.dumps(index | {"format": 1}))
    heard = cli("transcribe", recipe.pack, recipe.folder / "data/test", "--view", "rover").ok
    assert heard == (built.exp / "multiview/decode/rover/test/text").read_text()
    assert (
        "unknown view 'joint'" in cli("transcribe", recipe.pack, recipe.folder / "data/test", "--view", "joint").refusal
    )


def test_two_ctc_frames_a_token_train_and_decode(recipe):
    recipe.run("decoder.draft={outputs: 2, in_prompt: false}", "search.ctc_weight=0.6", "train.epochs=1")
    assert recipe.measure_wer("joint") < 40
