"""The fast encoders against S3PRL and transformers themselves."""

import http.server
import threading

import numpy as np
import pytest
import soxr
import torch
import transformers as hf
from devices import FUSED_DEVICES, choose_compute
from s3prl.nn import S3PRLUpstream
from small_models import save_native_encoder, save_transformers_encoder, save_whisper

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.tokenizers.encoders.options import EncoderOptions
from espnet_ext.tokenizers.encoders.pool import EncoderPool, load_encoder
from espnet_ext.tokenizers.encoders.wav2vec2 import Wav2Vec2Encoder
from espnet_ext.tokenizers.ssl import extract_features

EXACT = Compute.choose("cpu", "fp32")


@torch.inference_mode()
def states_of(speech, compute=EXACT, **options):
    encoder, _ = load_encoder(EncoderOptions(layer=0, **options), compute)
    states = encoder(torch.from_numpy(speech).to(compute.device), range(encoder.depth + 1))
    return encoder, [state.cpu() for state in states.values()]


def assert_close(ours, theirs, tolerance=1e-4):
    for own, other in zip(ours, theirs, strict=True):
        assert len(other) - len(own) in (0, 1)  # S3PRL repeats the last frame.
        assert (own - other[: len(own)]).norm() < tolerance * other.norm()


@torch.inference_mode()
def s3prl_states(speech, name, checkpoint=None):
    states, _ = S3PRLUpstream(name, checkpoint).eval()(torch.from_numpy(speech)[None], torch.tensor([len(speech)]))
    return [state[0] for state in states]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("family", ["hubert", "wavlm", "wav2vec2"])
def test_native_upstreams_match_s3prl_at_every_layer(tmp_path, speech, family, large):
    checkpoint = save_native_encoder(tmp_path / "model.pt", family, large)
    encoder, states = states_of(speech, upstream=f"{family}_local", checkpoint=checkpoint)
    assert isinstance(encoder, Wav2Vec2Encoder)
    assert_close(states, s3prl_states(speech, f"{family}_local", checkpoint))


@pytest.mark.parametrize(
    ("family", "large"),
    [("wav2vec2", False), ("wav2vec2", True), ("hubert", True), ("wavlm", False), ("wavlm", True), ("unispeech", True)],
)
def test_checkpoints_match_transformers_and_the_last_layer_is_normalised(tmp_path, speech, family, large):
    folder = save_transformers_encoder(tmp_path, family, large)
    inputs = hf.AutoFeatureExtractor.from_pretrained(folder)(speech, sampling_rate=16000, return_tensors="pt")
    output = hf.AutoModel.from_pretrained(folder)(inputs.input_values, output_hidden_states=True)
    assert_close(
        states_of(speech, checkpoint=folder)[1], [s[0] for s in (*output.hidden_states[:-1], output.last_hidden_state)]
    )


def test_mms_in_its_published_layout_matches_s3prl(tmp_path, speech):
    folder = save_transformers_encoder(tmp_path, "wav2vec2", True)
    wanted = s3prl_states(speech, "hf_wav2vec2_custom", folder)
    old_names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    weights = hf.AutoModel.from_pretrained(folder).state_dict()
    for new, old in old_names.items():
        weights = {name.replace(new, old): tensor.clone() for name, tensor in weights.items()}
    torch.save({f"wav2vec2.{name}": tensor for name, tensor in weights.items()}, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_close(states_of(speech, upstream="hf_wav2vec2_custom", checkpoint=folder)[1][:-1], wanted[:-1])


def test_whisper_matches_transformers(speech):
    name = "openai/whisper-tiny"
    features = hf.WhisperFeatureExtractor.from_pretrained(name)(speech, sampling_rate=16000, return_tensors="pt")
    output = hf.WhisperModel.from_pretrained(name).encoder(features.input_features, output_hidden_states=True)
    wanted = [state[0, :151] for state in (*output.hidden_states[:-1], output.last_hidden_state)]
    assert_close(states_of(speech, checkpoint=name)[1], wanted, 1e-3)
    assert len(states_of(np.tile(speech, 11), checkpoint=name, pad_to_window=False)[1][4]) == 1656


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", "abc")
def test_half_precision_is_close(encoders, speech, name, device):
    half = states_of(speech, Compute.choose(device, "bf16"), checkpoint=encoders[name])[1]
    assert_close(half, states_of(speech, checkpoint=encoders[name])[1], 0.05)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda_unfused", marks=pytest.mark.cuda), *FUSED_DEVICES])
@pytest.mark.parametrize("name", ["a", "c", "whisper"])
@torch.inference_mode()
def test_a_packed_batch_gives_each_utterance_its_own_features(encoders, speech, tmp_path, name, device):
    compute = choose_compute(device, "fp32" if device == "cpu" else "fp16")
    if name == "whisper":
        hf.WhisperFeatureExtractor().save_pretrained(save_whisper(tmp_path))
    options = {"checkpoint": encoders.get(name, str(tmp_path)), "pad_to_window": False}
    encoder, _ = load_encoder(EncoderOptions(layer=0, **options), compute)
    waves = [
        speech[:1280],
        5 * speech[3000:3100],
        speech[: 22_001 if device == "interpreter" else None],
        speech[-2000:],
    ]
    batch = encoder.encode_batch(
        [torch.from_numpy(wave).to(compute.device) for wave in waves], range(encoder.depth + 1)
    )
    for index, wave in enumerate(waves):
        expected = states_of(wave, **options)[1]
        assert [len(states[index]) for states in batch.values()] == list(map(len, expected))
        assert_close([states[index].cpu() for states in batch.values()], expected, 1e-5 if device == "cpu" else 5e-3)


def test_any_other_upstream_runs_through_s3prl(speech):
    assert_close(states_of(speech, upstream="fbank")[1], s3prl_states(speech, "fbank"))


def test_one_pass_serves_all_layers_and_stops_at_the_deepest(encoders, speech, monkeypatch):
    pool, calls, real = EncoderPool(EXACT), [], Wav2Vec2Encoder.compute_batch_states
    monkeypatch.setattr(
        Wav2Vec2Encoder, "compute_batch_states", lambda self, *given: calls.append(self) or real(self, *given)
    )
    layers = [pool.layer(EncoderOptions(checkpoint=encoders["a"], layer=layer)) for layer in (1, 2)]
    assert not torch.equal(layers[0](speech), layers[1](speech))
    assert [len(encoder.transformer.blocks) for encoder in calls] == [2]


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_a_speed_plays_the_audio_slower_or_faster_through_the_same_model(encoders, speech, speed):
    pool = EncoderPool(EXACT)
    natural, played = (pool.layer(EncoderOptions(checkpoint=encoders["a"], layer=1, speed=s)) for s in (1, speed))
    own, other = natural(speech), played(speech)
    assert len(other) == pytest.approx(len(own) / speed, abs=1)
    assert torch.equal(other, natural(soxr.resample(speech, round(16000 * speed), 16000)))
    assert played.record is natural.record
    fused = extract_features([natural, played], [speech])[0]
    assert len(fused) == pytest.approx(max(len(own), len(other)), abs=2)
    assert len(played(speech[:1])) > 0


def test_the_natural_speed_is_no_part_of_a_tokenizers_identity(encoders):
    plain, natural, slow = (
        EncoderOptions(checkpoint=encoders["a"], layer=1, **speed).identity()
        for speed in ({}, {"speed": 1.0}, {"speed": 0.9})
    )
    assert list(plain) == ["upstream", "checkpoint", "layer", "pad_to_window"]
    assert plain == natural != slow


def test_early_fusion_lines_up_different_frame_rates(encoders, speech):
    pool = EncoderPool(EXACT)
    slow, fast = (
        pool.layer(EncoderOptions(checkpoint=encoders["a"], layer=1)),
        pool.layer(EncoderOptions(upstream="fbank", layer=0)),
    )
    wanted = torch.cat([slow(speech).repeat_interleave(2, 0), fast(speech)[:300]], 1)
    assert torch.equal(extract_features([slow, fast], [speech])[0], wanted)


def test_mistakes_are_named(encoders, speech):
    with pytest.raises(UserError, match="is a wavlm model"):
        states_of(speech, upstream="hf_wav2vec2_custom", checkpoint=encoders["c"])
    with pytest.raises(UserError, match="Did you mean 'wavlm_large'"):
        states_of(speech, upstream="wavlm_lrage")
    with pytest.raises(UserError, match="has layers 0 to 3, not 4"):
        EncoderPool(EXACT).layer(EncoderOptions(checkpoint=encoders["a"], layer=4))(speech)


def test_a_refused_download_is_not_kept_as_the_checkpoint(speech, tmp_path, monkeypatch):
    monkeypatch.setattr("s3prl.util.download._download_dir", tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(UserError, match="the server refused it"):
            states_of(speech, upstream="hubert_url", checkpoint=f"http://127.0.0.1:{server.server_port}/model.pt")
        server.shutdown()
    assert not list(tmp_path.glob("*.pt"))
