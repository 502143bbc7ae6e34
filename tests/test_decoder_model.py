"""The fast training path against transformers and peft themselves."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from decoding import VOCABULARY, build_model, compute_reference_logits, random_examples, reference_model
from devices import FUSED_DEVICES

from espnet_ext.common.compute import Compute
from espnet_ext.decoder import llama
from espnet_ext.decoder.attention import PaddedAttention
from espnet_ext.training.schedule import cosine_factor
from espnet_ext.training.step import passes, run_batch

ALL_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
NO_SCALING = torch.amp.GradScaler("cpu", enabled=False)


def plain_loss(model, reference, examples):
    """One unpadded sequence at a time, with logits everywhere."""
    total = 0
    for prompt, text in examples:
        logits = compute_reference_logits(reference, model.speech([prompt])[0].cpu(), text)[:, model.output_ids]
        targets = torch.searchsorted(model.output_ids, torch.tensor([*text, model.end]))
        total = total + F.cross_entropy(logits, targets, reduction="sum")
    return total / sum(len(example.text) + 1 for example in examples)


def compute_statistics(model, examples, tokens, scaler):
    return dict(zip(model.statistics, run_batch(model, examples, tokens, scaler)[0].tolist(), strict=True))


def assert_matches_reference(llm, model, options, tolerance, scaler=NO_SCALING, lengths=(0, 7, 40, 41, 150, 300)):
    examples = random_examples(lengths)
    reference, adapter = reference_model(llm, options, model)
    loss = plain_loss(model, reference, examples)
    wanted = torch.autograd.grad(loss, [*adapter.values(), model.speech.rows])
    stats = compute_statistics(model, examples, 256, scaler)
    got = [parameter.grad.cpu() / scaler.get_scale() for parameter in (*model.adapter.values(), model.speech.rows)]
    assert stats["loss"] == pytest.approx(loss.item(), rel=tolerance)
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours - theirs.cpu()).norm() < 10 * tolerance * theirs.norm()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen2", ALL_PROJECTIONS[:4]),
        ("qwen2", ALL_PROJECTIONS),
        ("llama", ["v_proj", "up_proj"]),
        ("qwen3", ALL_PROJECTIONS),
        ("llama3", ["k_proj"]),
        ("gpt2", ["c_attn"]),
        ("gemma4", ["q_proj", "v_proj"]),
    ],
)
def test_loss_and_gradients_match_transformers_with_peft(llms, family, targets):
    model, options = build_model(llms[family], lora_targets=targets)
    assert isinstance(model.backbone, llama.Llama) == (family not in ("gpt2", "gemma4"))
    assert_matches_reference(llms[family], model, options, 1e-4)


@pytest.mark.parametrize("ctc_weight", [0, 0.3])
def test_the_static_shapes_of_cuda_graphs_change_no_gradient(llms, monkeypatch, ctc_weight):
    def attend_without_flash(offsets, max_length):
        assert offsets.diff().max() <= max_length
        return PaddedAttention(offsets.diff().tolist(), offsets.device, pad_to_longest=True)

    monkeypatch.setattr(llama, "FlashAttention", attend_without_flash)
    model, gradients = build_model(llms["qwen2"], ctc_weight=ctc_weight)[0], []
    for static_forward in (None, model.backbone._compute_static_states):
        model.backbone.static_forward = static_forward
        run_batch(model, random_examples([0, 7, 40, 41, 150, 300]), 256, NO_SCALING)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-5 * gradients[0].norm()


def test_flash_attention_accepts_grouped_heads_in_both_directions():
    query, key, value = (
        torch.empty(9, n, 64, device="meta", dtype=torch.bfloat16, requires_grad=True) for n in (14, 2, 2)
    )
    output = llama.FlashAttention(torch.empty(3, device="meta", dtype=torch.int32), 5)(0, query, key, value)
    assert output.shape == (9, 14 * 64)
    assert [x.shape[1] for x in torch.autograd.grad(output.sum(), [query, key, value])] == [14, 2, 2]


def test_batches_of_the_papers_size_are_padded_little_and_to_few_shapes():
    rng, shapes, padded_tokens, tokens = np.random.default_rng(0), set(), 0, 0
    for lengths in rng.integers(100, 500, (2000, 16)).tolist():
        padded, rows = llama.pad_to_budget(lengths, np.arange(sum(lengths) // 8))
        shapes.add((sum(padded), len(padded), len(rows)))
        padded_tokens, tokens = padded_tokens + sum(padded), tokens + sum(lengths)
    assert len(shapes) <= 24
    assert padded_tokens < 1.03 * tokens


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_cuda_graphs_match_the_reference_as_shapes_grow_and_repeat(llms, family):
    model, options = build_model(llms[family], "cuda", "bf16", lora_targets=ALL_PROJECTIONS)
    model.enable_cuda_graphs()
    for lengths in ([30, 9], [150, 7, 300], [8, 33], [20, 21, 600], [150, 9, 299]):
        assert_matches_reference(llms[family], model, options, 1e-2, lengths=lengths)
    assert len(model.backbone.static_forward.captures) > 1


@pytest.mark.parametrize("device", FUSED_DEVICES)
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_fused_kernels_match_the_reference(llms, monkeypatch, device, family):
    monkeypatch.setattr("espnet_ext.training.step._MOST_CONCURRENT_PASSES", 1)  # The interpreter is not thread-safe.
    model, options = build_model(llms[family], device, "fp16", lora_targets=ALL_PROJECTIONS)
    assert model.compute.fused_kernels
    scaler = torch.amp.GradScaler(model.compute.device.type, init_scale=256)
    assert_matches_reference(llms[family], model, options, 2e-3, scaler, [0, 11])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close(llms, monkeypatch, device, precision):
    monkeypatch.setattr("decoding.choose_compute", Compute.choose)  # The kernels that a user gets.
    model, options = build_model(llms["qwen2"], device, precision)
    scaler = torch.amp.GradScaler(device, init_scale=256, enabled=precision == "fp16")
    assert_matches_reference(llms["qwen2"], model, options, 1e-2, scaler)


def test_a_checkpoint_holds_only_what_is_trained_and_loads_strictly(llms):
    model, _ = build_model(llms["qwen2"], ctc_weight=0.3)
    state = model.state_dict()
    assert {name.split(".")[0] for name in state} == {"lora", "speech", "ctc"}
    assert state.keys() == {name for name, value in model.named_parameters() if value.requires_grad}
    assert state["speech.rows"].shape[0] == VOCABULARY.size
    del state["speech.rows"]
    with pytest.raises(RuntimeError, match="speech.rows"):
        model.load_state_dict(state)


def test_the_ctc_loss_is_mixed_in_by_its_weight_and_reaches_the_embeddings(llms):
    examples = random_examples([20, 30])
    plain, mixed = (build_model(llms["qwen2"], ctc_weight=weight)[0] for weight in (0, 0.3))
    mixed.load_state_dict(plain.state_dict(), strict=False)
    alone, stats = (compute_statistics(model, examples, 1024, NO_SCALING) for model in (plain, mixed))
    assert stats["loss_text"] == pytest.approx(alone["loss"], rel=1e-5)
    assert stats["loss"] == pytest.approx(0.7 * stats["loss_text"] + 0.3 * stats["loss_ctc"], rel=1e-5)
    assert not torch.allclose(mixed.speech.rows.grad, 0.7 * plain.speech.rows.grad, atol=1e-5)


def test_passes_lose_no_example_and_bound_their_size():
    examples = random_examples(np.random.default_rng(0).integers(1, 200, 37))
    groups = passes(examples, 500, 2)
    assert sorted(map(id, examples)) == sorted(id(example) for group in groups for example in group)
    assert max(sum(example.length for example in group) for group in groups) < 550


def test_the_rate_warms_up_and_follows_a_cosine_by_update():
    factors = [cosine_factor(step, 110, 0.09) for step in range(110)]
    assert factors[0] == pytest.approx(0.1)
    assert (factors[10], factors[60]) == (1, pytest.approx(0.5))
    assert 0 < factors[-1] < 1e-3
