"""Perturbations, held-out noise, and `espnet-ext robustness`."""

import json
import shutil

import numpy as np
import pytest
import scipy.signal
import soundfile
from commands import cli
from hypothesis import given
from hypothesis import strategies as st

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.data.directory import Utterance
from espnet_ext.data.noise import NoiseOptions, Perturbation, RandomNoise, noise_kinds
from espnet_ext.data.non_speech import non_speech
from espnet_ext.robustness.conditions import split_kinds
from espnet_ext.robustness.measure import unit_stability


def snr_of(clean, noisy):
    return 10 * np.log10(np.mean(clean**2) / np.mean((noisy - clean) ** 2))


@pytest.fixture(scope="module")
def noises(tmp_path_factory):
    """A short clip, a mostly silent one, one at another rate, and files that are not clips."""
    folder, random = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    clips = {
        "short/a.wav": (random.normal(0, 0.1, 200), 16000),
        "sparse/a.FLAC": (np.pad(random.normal(0, 0.1, 3200), (100_000, 100_000)), 16000),
        "whistle/deep/a.wav": (np.sin(2 * np.pi * 1000 * np.arange(44100) / 44100)[:, None] * [0.5, 0.3], 44100),
    }
    for name, (wave, rate) in clips.items():
        (folder / name).parent.mkdir(parents=True)
        soundfile.write(folder / name, wave, rate)
    (folder / "CREDITS.tsv").write_text("path\n")
    (folder / "short/._a.wav").write_text("left by a Mac")
    return folder


@given(
    st.sampled_from(["gaussian", "pink", "brown", "short", "sparse", "whistle"]),
    st.floats(-10, 40),
    st.integers(0, 99),
    st.integers(400, 48000),
)
def test_the_snr_is_true_and_the_seed_decides(speech, noises, kind, snr, seed, samples):
    clips = noise_kinds(noises).get(kind)
    noise, wave = Perturbation("real" if clips else kind, snr, clips), speech[:samples]
    first, again = (noise(wave, np.random.default_rng(seed)) for _ in range(2))
    assert (first.dtype, first.tolist()) == (np.float32, again.tolist())
    assert snr_of(wave, first) == pytest.approx(snr, abs=0.01)


@pytest.mark.parametrize(("kind", "decibels_an_octave"), [("gaussian", 0), ("pink", -3), ("brown", -6)])
def test_colours_have_their_slopes(speech, kind, decibels_an_octave):
    hertz, power = scipy.signal.welch(Perturbation(kind, 0)(speech, np.random.default_rng(0)) - speech, 16000)
    assert np.polyfit(np.log2(hertz[4:-1]), 10 * np.log10(power[4:-1]), 1)[0] == pytest.approx(
        decibels_an_octave, abs=0.3
    )


def test_a_recording_keeps_its_pitch_and_loses_its_silence(speech, noises):
    def added(kind):
        return Perturbation("real", 0, noise_kinds(noises)[kind])(speech, np.random.default_rng(0)) - speech

    assert np.abs(np.fft.rfft(added("whistle")[:16000])).argmax() == 1000
    assert min(part.std() for part in np.array_split(added("sparse"), 10)) > 0.5 * speech.std()


def test_bit_crush_leaves_that_many_levels():
    crushed = Perturbation("bit_crush", 4)(np.linspace(-1, 0.93, 999, dtype=np.float32), None)
    assert np.unique(crushed).tolist() == [step / 8 for step in range(-8, 8)]


@given(st.integers(0, 10**6))
def test_non_speech_is_audible_and_unclipped(seed):
    wave = non_speech(np.random.default_rng(seed))
    assert wave.dtype == np.float32
    assert 0.002 < np.abs(wave).max() < 1


def test_unseen_kinds_are_held_out_by_content(noises, tmp_path):
    options = NoiseOptions(folder=str(noises), unseen=["sparse"])
    assert [clip.relative_to(noises).parts[0] for clip in RandomNoise(options).clips] == ["short", "whistle"]
    assert split_kinds(noises, [], options.heard()) == (["short", "whistle"], ["sparse"])
    shutil.copytree(noises / "short", tmp_path / "renamed")
    with pytest.raises(UserError, match="trained on renamed.* not unseen"):
        split_kinds(tmp_path, ["renamed"], options.heard())
    with pytest.raises(UserError, match="Did you mean 'sparse'"):
        NoiseOptions(folder=str(noises), unseen=["spares"]).clips()


def test_ued_is_summed_edits_over_summed_length_without_deduplication(tmp_path):
    class ByLevel:
        n_units = 4

        def encode(self, wave):
            return (wave[::1600] > 0).astype(int)

    class Collapsed(ByLevel):
        def encode(self, wave):
            return 0 * super().encode(wave)

    soundfile.write(tmp_path / "a.wav", np.repeat([0.1, 0.1, 0.9], 1600), 16000)
    soundfile.write(tmp_path / "b.wav", np.repeat([0.9, -0.9, 0.9, -0.9, 0.9], 1600), 16000)
    utterances = [Utterance(name, tmp_path / f"{name}.wav") for name in "ab"]
    crush = {"crush": Perturbation("bit_crush", 2)}
    found = unit_stability({"level": ByLevel(), "one": Collapsed()}, utterances, crush, Compute.choose("cpu"), 0)
    assert (found["level"]["ued"], found["level"]["units_used"], found["level"]["bitrate"]) == (25, 2, 20)
    assert (found["one"]["ued"], found["one"]["units_used"], found["one"]["entropy_bitrate"]) == (0, 1, 0)


def test_the_command_measures_a_recipe(recipe, noises):
    figures = json.loads(cli("robustness", recipe.folder, "--noise", noises, "--snr", 40, -10, "--json").ok)
    assert list(figures["tokenizers"]) == ["a", "b", "c"]
    assert list(figures["levels"]) == ["gaussian", "pink", "brown", "bit_crush", "real", "unseen"]
    assert all(0 < own["ued"] < 100 for own in figures["tokenizers"].values())
    model = figures["recognisers"]["multiview"]
    clean, _, drowned = (one["wer"] for one in model["errors"])
    assert clean == recipe.results()["multiview", model["view"], "test"]["wer"] < drowned
    assert "-10 dB" in (recipe.exp / "robustness/robustness.md").read_text()
    assert (recipe.exp / "robustness/robustness.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_are_named(built, tmp_path):
    speech = built.folder / "data/test"
    for arguments, cause in [
        ([tmp_path], "is not a packed model"),
        ([built.pack], "--data"),
        ([built.pack, "--data", speech / "wav.scp"], "'text'"),
        ([built.pack, "--data", speech, "--noise", tmp_path], "not a folder with noise clips"),
        ([built.pack, "--data", speech, "--wer-noise", "unseen"], "unknown noise"),
    ]:
        assert cause in cli("robustness", *arguments).refusal
