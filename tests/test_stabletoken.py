"""Voting-LFQ against its definitions, and StableToken through a recipe."""

import json
from pathlib import Path

import pytest
import soundfile
import torch
import transformers as hf
from commands import cli, table_of
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from small_models import save_whisper
from tone_recipe import PITCHES

from espnet_ext.common.checkpoint import find_checkpoint
from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.data.sequences import Sequences
from espnet_ext.data.table import read_text
from espnet_ext.inference.inputs import utterances_in
from espnet_ext.tokenizers.base import Corpus
from espnet_ext.tokenizers.encoders.pool import EncoderPool
from espnet_ext.tokenizers.registry import load_tokenizer
from espnet_ext.tokenizers.stable.layout import VotingEncoder, save_layout
from espnet_ext.tokenizers.stable.options import StableOptions
from espnet_ext.tokenizers.stable.reader import TokenReader
from espnet_ext.tokenizers.stable.tokenizer import StableTokenizer
from espnet_ext.tokenizers.stable.training import StableJob, StableTraining
from espnet_ext.tokenizers.stable.voting import codes_of, majority_tokens, soft_vote, voting_losses

FP32 = Compute.choose("cpu", "fp32")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@given(st.integers(0, 8191), st.permutations(range(13)))
def test_the_token_survives_when_every_voter_is_wrong_in_other_bits(token, order):
    projections = codes_of(torch.tensor([token]), 13).repeat(5, 1, 1)
    for voter in range(5):
        projections[voter, 0, order[2 * voter : 2 * voter + 4]] *= -1
    assert all(majority_tokens(one[None]) != token for one in projections)
    assert majority_tokens(projections).tolist() == [token]


def test_bit_j_weighs_two_to_the_j_and_zero_is_not_a_one():
    assert majority_tokens(torch.tensor([[[0.0, 0.1, -1.0, 3.0]]])).tolist() == [10]


def test_the_soft_vote_is_the_mean_sign_with_a_straight_through_gradient():
    projections = torch.tensor([[[2.0]], [[0.1]], [[-5.0]]], requires_grad=True)
    vote = soft_vote(projections)
    assert vote.item() == pytest.approx(1 / 3)
    assert torch.autograd.grad(vote, projections)[0].flatten().tolist() == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("temperature", [0.01, 1])
def test_the_losses_are_those_over_the_whole_codebook(temperature):
    projections = torch.randn(3, 20, 5, generator=torch.Generator().manual_seed(0)).double()
    codes = codes_of(torch.arange(32), 5).double()
    shares = (-torch.cdist(projections, codes).square() / temperature).softmax(2)
    entropy = torch.special.entr(shares).sum(2).mean() - torch.special.entr(shares.mean(1)).sum(1).mean()
    consensus = sum((one - projections.mean(0)).square().mean() for one in projections)
    commitment = (projections - projections.sign().mean(0)).square().mean()
    wanted = [float(value) for value in (consensus, commitment, entropy)]
    assert list(map(float, voting_losses(projections.float(), temperature))) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(
    ("conf", "cause"), [({"voters": 4}, "odd"), ({"noisy_voters": 3}, "fewer than half"), ({"voter": 3}, "'voters'")]
)
def test_bad_settings_are_named(conf, cause):
    with pytest.raises(UserError, match=cause):
        StableOptions.parse(conf, "stable")


def test_a_stand_in_for_the_released_checkpoint_gives_the_tokens_of_transformers(whisper, speech, tmp_path):
    encoder, voters = hf.WhisperModel.from_pretrained(whisper).encoder, [torch.nn.Linear(32, 13) for _ in range(5)]
    weights = {name: value for name, value in encoder.state_dict().items() if not name.startswith("layers.1.")}
    weights |= torch.nn.ModuleList(voters).state_dict(prefix="quantizer.project_in.")
    (folder := tmp_path / "StableToken/tokenizer").mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    config = encoder.config.to_dict() | {"quantize_position": 1, "pooling_position": 1, "pooling_kernel_size": 2}
    (folder / "config.json").write_text(json.dumps(config | {"pooling_type": "avg", "num_voters": 5}))
    tokenizer = StableTokenizer(StableOptions(released=str(folder.parent)), EncoderPool(FP32))
    tokenizer.fit(Corpus([], 0), tmp_path)
    tokenizer.load(tmp_path)

    wave = speech.repeat(10)[:480_000]
    features = hf.WhisperFeatureExtractor()(wave, sampling_rate=16000, return_tensors="pt").input_features
    states = encoder(features, output_hidden_states=True).hidden_states[1].view(750, 2, 32).mean(1)
    wanted = majority_tokens(torch.stack([voter(states) for voter in voters])).numpy()
    assert (tokenizer.n_units, len(tokenizer.encode(speech))) == (8192, 76)
    assert (tokenizer.encode(wave) == wanted).mean() > 0.99
    save_file(weights | {"conv1.bias": torch.zeros(32)}, folder / "model.safetensors")
    with pytest.raises(UserError, match="digest differs"):
        tokenizer.load(tmp_path)


@pytest.mark.parametrize(("voters", "noisy"), [(1, 0), (3, 1), (5, 0), (5, 2), (7, 3)])
def test_a_minority_hears_noise_and_the_stored_tokenizer_is_the_trained_one(built, whisper, tmp_path, voters, noisy):
    data = built.folder / "data/train"
    corpus = Corpus(utterances_in([data])[:4], 0, read_text(data / "text"))
    options = StableOptions(whisper=whisper, layer=2, voters=voters, noisy_voters=noisy, noise={"kinds": ["gaussian"]})
    training = StableTraining(StableJob(options, corpus, torch.float32))
    model = training.build_model("cpu")
    training.prepare(model, None, 0)
    save_layout(tmp_path, training.whisper.config, 2, model.whisper.model.encoder.state_dict(), *model.voters())
    stored = VotingEncoder(find_checkpoint(str(tmp_path), ()), FP32)
    chosen = set()
    for epoch in range(1, 6):
        example = training.epoch("train", epoch)[0][0]
        states = stored(model.padded(example.utterance.load()), [2])[2]
        clean = torch.stack([states @ weight.T + bias for weight, bias in zip(stored.weight, stored.bias, strict=True)])
        differ = ((model._one(example)[1] - clean).abs().amax((1, 2)) > 1e-3).nonzero().flatten().tolist()
        assert len(differ) == noisy
        chosen.add(tuple(differ))
    assert (len(chosen) > 1) == (noisy > 0)


def test_with_the_papers_losses_it_keeps_the_contract(built, whisper):
    conf = f"{{whisper: {whisper}, layer: 1}}"
    assert cli("check-tokenizer", "stabletoken", built.folder / "data/dev", "--conf", conf).ok.count("ok: ") == 8


def test_another_recipes_tokenizer_keeps_its_tokens_and_the_noise_that_it_heard(built, whisper, speech, tmp_path):
    (tmp_path / "noise/babble").mkdir(parents=True)
    soundfile.write(tmp_path / "noise/babble/clip.wav", speech, 16000)
    data = built.folder / "data/dev"
    corpus = Corpus(utterances_in([data])[:4], 0, read_text(data / "text"))
    options = {
        "trained": StableOptions(whisper=whisper, layer=1, noise={"folder": str(tmp_path / "noise")}),
        "borrowed": StableOptions(released=str(tmp_path / "trained")),
    }
    trained, borrowed = tokenizers = [StableTokenizer(own, EncoderPool(FP32)) for own in options.values()]
    for name, tokenizer in zip(options, tokenizers, strict=True):
        (tmp_path / name).mkdir()
        tokenizer.fit(corpus, tmp_path / name)
        tokenizer.load(tmp_path / name)
    assert borrowed.encode(speech).tolist() == trained.encode(speech).tolist()
    assert borrowed.noise_heard() == trained.noise_heard() != []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_warm_start_lowers_the_restoring_loss_and_resumes(built, whisper, tmp_path, device):
    data = built.folder / "data/dev"
    corpus = Corpus(utterances_in([data]), 0, read_text(data / "text"))
    weights = {"commitment_weight": 0.1, "entropy_weight": 0}
    options = StableOptions(whisper=whisper, layer=1, warm_start={"steps": 40, "width": 32, "lr": 1e-2}, **weights)
    training, losses = StableTraining(StableJob(options, corpus, torch.float32)), []
    for prepared in (False, True, True):
        model = training.build_model(device).to(device)
        model.standardise_by([utterance.load() for utterance in corpus.utterances])
        if prepared:
            training.prepare(model, tmp_path, 60)
        losses.append(float(model(training.epoch("valid", 1)[0])[1]["loss_restoring"]))
    assert 0.8 * losses[0] > losses[1] == pytest.approx(losses[2])


def test_it_trains_in_stage_3_and_is_a_view_like_any_other(recipe, whisper):
    train = "{epochs: 6, batch_size: 8, lr: 3e-3, new_lr: 3e-3}"
    weights = "consensus_weight: 1, commitment_weight: 0.2, entropy_weight: 0.1, entropy_temperature: 1"
    conf = f"{{whisper: {whisper}, layer: 1, bits: 5, {weights}, warm_start: {{steps: 80, width: 64}}, train: {train}}}"
    settings = [f"tokenizers.stable={{tokenizer: stabletoken, tokenizer_conf: {conf}}}", "search.ctc_weight=0.7"]
    settings += ["systems.multiview.of=[stable, a]", "train.epochs=1", "decoder.draft.in_prompt=false"]
    recipe.run(*settings)
    assert recipe.results()["multiview", "stable", "test"]["wer"] <= 30
    speech = recipe.folder / "data/test"
    heard = cli("transcribe", recipe.pack, speech, "--view", "stable").ok
    assert heard == (recipe.exp / "multiview/decode/stable/test/text").read_text()
    units = Sequences(recipe.folder / "dump/units/stable/test")
    assert table_of(cli("tokenize", recipe.pack, speech, "--view", "stable").ok)["u74"] == " ".join(map(str, units[0]))
    assert not list(recipe.pack.rglob("training"))

    folder = Path(recipe.folder, "dump/tokenizers/stable/model")
    reader = TokenReader(folder, load_tokenizer(folder, EncoderPool(FP32)).config, FP32)
    assert {word for own in units for word in reader(own).split()} <= set(PITCHES)  # Untrained, it writes any token.
    assert any(map(reader, units))
    assert recipe.run(*settings) == set()
