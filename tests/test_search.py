"""Beam search against transformers' `generate`, and confidences against teacher forcing."""

import math

import numpy as np
import pytest
import torch
from decoding import VIEW, VOCABULARY, build_model, compute_reference_logits, reference_model
from devices import FUSED_DEVICES, choose_compute
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForCausalLM

from espnet_ext.common.checkpoint import LLM_FILES, find_checkpoint
from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.decoder.examples import Heard
from espnet_ext.decoder.kernels import summarize_blocks
from espnet_ext.decoder.options import SearchOptions
from espnet_ext.decoder.recognition import Decoder
from espnet_ext.decoder.search import BLOCK_SIZE, beam_search, select_top_k
from espnet_ext.decoder.spelling import LetterSpelling
from espnet_ext.decoder.stored import save_decoder
from espnet_ext.decoder.text import TextCodec, is_upper_case

LENGTHS = [0, 3, 30, 31, 70, 140]


def stored(llm, folder, device="cpu", precision="fp32", **settings):
    """A decoder after saving and loading, and its plain twin. It writes few tokens, so they repeat and end."""
    model, options = build_model(llm, **settings)
    facts = {"llm": find_checkpoint(llm, LLM_FILES).record(), "options": options.plain(), "blocks": VOCABULARY.blocks}
    facts |= {"upper_case": False, "tokens_per_second": 4, "usual_seconds": 5}
    ids = {"output_ids": model.output_ids[-12:], "symbols": torch.arange(3)}
    save_decoder(folder, facts, model.adapter, model.speech.exported() | ids)
    return Decoder(folder, choose_compute(device, precision)), reference_model(llm, options, model)[0]


def utterances(lengths=LENGTHS):
    random = np.random.default_rng(0)
    return [Heard({"a": random.integers(0, 50, length)}, length / 25) for length in lengths]


@torch.inference_mode()
def searched(decoder, options, limit, lengths=LENGTHS):
    prompts = decoder.embed_prompts(VIEW, utterances(lengths))
    for batch in decoder._iter_batches(dict(enumerate(map(len, prompts))), options.beams):
        chosen = [prompts[index] for index in batch]
        found = beam_search(
            decoder.backbone, chosen, [limit] * len(batch), decoder.output_ids, decoder.codec.end, options
        )
        yield from zip((prompt.cpu() for prompt in chosen), found, strict=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("family", "beams", "penalty", "length_penalty"),
    [
        ("qwen2", 5, 1.2, 1.0),
        ("qwen2", 3, 3.0, 0.0),
        ("llama", 2, 1.0, 2.0),
        ("qwen3", 5, 1.2, 1.0),
        ("gpt2", 4, 1.2, 1.0),
    ],
)
def test_hypotheses_and_probabilities_are_those_of_transformers(
    llms, tmp_path, device, family, beams, penalty, length_penalty
):
    decoder, reference = stored(
        llms[family], tmp_path, device, lora_targets=["c_attn" if family == "gpt2" else "v_proj"]
    )
    barred = torch.full((reference.config.vocab_size,), -torch.inf).index_fill(0, torch.tensor(decoder.output_ids), 0)
    reference.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits + barred)
    options, end = (
        SearchOptions(beams=beams, repetition_penalty=penalty, length_penalty=length_penalty),
        decoder.codec.end,
    )
    for prompt, found in searched(decoder, options, 20):
        wanted = reference.generate(
            inputs_embeds=prompt[None],
            num_beams=beams,
            repetition_penalty=penalty,
            length_penalty=length_penalty,
            max_new_tokens=20,
            pad_token_id=end,
        )
        assert found.tokens == [token for token in wanted[0].tolist() if token != end]
        assert_probabilities_match(decoder, reference, prompt, found, 1e-3)


def assert_probabilities_match(decoder, reference, prompt, hypothesis, tolerance):
    log_probs = compute_reference_logits(reference, prompt, hypothesis.tokens)[:-1, decoder.output_ids].log_softmax(1)
    expected = log_probs[range(len(log_probs)), np.searchsorted(decoder.output_ids, hypothesis.tokens)]
    assert hypothesis.log_probabilities == pytest.approx(expected.tolist(), abs=tolerance)


def test_gemma_4_is_searched_in_one_batch_with_its_per_layer_embeddings(llms, tmp_path):
    decoder, reference = stored(llms["gemma4"], tmp_path, lora_targets=["q_proj"])
    assert len(list(decoder._iter_batches(dict(enumerate(LENGTHS)), 3))) == 1
    decoder.codec.end = -1
    for prompt, hypothesis in searched(decoder, SearchOptions(beams=3), 8):
        assert len(hypothesis.tokens) == 8
        assert_probabilities_match(decoder, reference, prompt, hypothesis, 1e-3)


@pytest.mark.parametrize("device", FUSED_DEVICES)
@torch.inference_mode()
def test_fused_decoding_follows_beams_while_the_cache_grows_and_shrinks(llms, tmp_path, device):
    decoder, reference = stored(llms["qwen2"], tmp_path, device, "fp16")
    assert decoder.backbone.compute.fused_kernels
    prompts, rng = decoder.embed_prompts(VIEW, utterances([3, 30, 9])), np.random.default_rng(0)
    state = decoder.backbone.prefill(torch.cat(prompts), list(map(len, prompts)), 5)
    histories, capacity = np.zeros((3, 1, 0), int), state.cache.visible.shape[2]
    for step in range(9 if device == "interpreter" else 40):
        active = np.arange(step in (1, 8), len(histories))
        parents, tokens = (rng.integers(limit, size=(len(active), 5)) for limit in (histories.shape[1], 250))
        state.advance(active, parents, tokens)
        histories = np.concatenate([histories[active[:, None], parents], tokens[:, :, None]], 2)
    assert state.cache.visible.shape[2] > capacity or device == "cuda"
    for history, logits in zip(histories[0], state.logits[0], strict=True):
        expected = compute_reference_logits(reference, prompts[2].cpu(), history)[-1, decoder.output_ids]
        assert (logits.cpu() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_hypothesis_does_not_depend_on_its_batch(llms, tmp_path, precision):
    decoder, _ = stored(llms["qwen2"], tmp_path, precision=precision)
    together = dict(decoder.recognise([VIEW], utterances(), SearchOptions()))
    for index, utterance in enumerate(utterances()):
        ((_, alone),) = decoder.recognise([VIEW], [utterance], SearchOptions())
        assert alone.words == together[index].words
        assert alone.confidences == pytest.approx(together[index].confidences, abs=1e-4)


def test_length_is_bounded_by_duration_and_context(llms, tmp_path):
    decoder, _ = stored(llms["llama"], tmp_path)
    decoder.codec.end = -1  # A decoder that never stops.
    decoder.codec.words = lambda tokens, scores: (tokens, scores)
    found = dict(decoder.recognise([VIEW], utterances([0, 50]), SearchOptions()))
    assert [len(found[index].words) for index in (0, 1)] == [10, 18]
    with pytest.raises(UserError, match="past the LLM's context"):
        list(decoder.recognise([VIEW], utterances([3000]), SearchOptions()))


def test_the_adapter_opens_in_peft_and_a_partial_one_is_refused(llms, tmp_path):
    from safetensors.torch import load_file, save_file

    _, reference = stored(llms["qwen2"], tmp_path)
    opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llms["qwen2"]), tmp_path)
    assert torch.allclose(opened(torch.arange(9)[None]).logits, reference(torch.arange(9)[None]).logits)
    weights = {name: value.clone() for name, value in load_file(tmp_path / "adapter_model.safetensors").items()}
    weights.popitem()
    save_file(weights, tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match="does not hold the LoRA weights"):
        Decoder(tmp_path, Compute.choose("cpu"))


def assert_blockwise_reductions_match(size, compute):
    values = torch.randn(3, size + 5, generator=torch.Generator().manual_seed(size)).to(compute.device)[:, :size]
    values[0, -1], values[1, : size // 2] = 9, -torch.inf
    maxima, normalizers = summarize_blocks(values, BLOCK_SIZE, compute)
    assert all(map(torch.equal, select_top_k(values, maxima, 10), values.topk(10)))
    assert torch.allclose(normalizers, values.logsumexp(1))


@given(st.integers(20, 3000))
def test_blockwise_reductions_are_topk_and_logsumexp(size):
    assert_blockwise_reductions_match(size, Compute.choose("cpu"))


@pytest.mark.parametrize("device", FUSED_DEVICES)
@pytest.mark.parametrize("size", [20, 17_000])
def test_fused_blockwise_reductions_are_topk_and_logsumexp(device, size):
    assert_blockwise_reductions_match(size, choose_compute(device, "fp16"))


@pytest.fixture(scope="module")
def codec(llms):
    return TextCodec(find_checkpoint(llms["qwen2"], LLM_FILES), upper_case=False)


@given(st.lists(st.sampled_from(["the", "door", "zq", "école", "你好", "<|endoftext|>", "<a>", "it's"]), max_size=6))
def test_a_words_confidence_is_the_geometric_mean_of_its_tokens(codec, words):
    pieces = codec.encode(words)
    (ids,) = codec.encode([" ".join(words)])
    scores = (-np.random.default_rng(0).random(len(ids))).tolist()
    ends = np.cumsum([len(piece) for piece in pieces], dtype=int)
    means = [math.exp(np.mean(scores[end - len(piece) : end])) for piece, end in zip(pieces, ends, strict=True)]
    assert codec.end not in ids
    assert codec.words(ids, scores) == (words, pytest.approx(means))


def test_upper_case_is_restored_only_where_that_loses_nothing(llms, codec):
    assert is_upper_case(["IT'S 2", "你好"])
    assert not is_upper_case(["A", "Paris"])
    upper = TextCodec(find_checkpoint(llms["qwen2"], LLM_FILES), upper_case=True)
    assert upper.encode(["THE DOOR"]) == codec.encode(["the door"])
    assert upper.words(codec.encode(["the door"])[0], [0, 0])[0] == ["THE", "DOOR"]


def test_output_tokens_are_text_only(codec):
    seen = np.array(codec.encode(["one two"])[0])
    small, alphabet, everything = (
        set(codec.output_ids(policy, seen).tolist()) for policy in ("seen", "alphabet", "all")
    )
    assert {*seen, codec.end} == small < alphabet < everything == set(range(codec.end + 1))
    assert set(codec.encode(["town"])[0]) <= alphabet
    assert not set(codec.encode(["door"])[0]) <= alphabet


def test_a_draft_in_letters_becomes_the_llms_own_tokens(codec):
    spelling = LetterSpelling(codec.letters(["the door"]), codec)
    (text,) = codec.encode(["the door"])
    path = np.array([0, *(spelling.classes(np.array(text)) - 1), 0])  # With stray spaces around it.
    sure = np.where(np.arange(len(path)) == 6, 0.25, 1)
    tokens, probabilities = spelling.tokens(path[:, None], sure[:, None])
    assert (tokens[:, 0].tolist(), probabilities[:, 0].tolist()) == (text, [1, 0.25])
