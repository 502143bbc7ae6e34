"""Synthesises the demo's corpus: Piper voices speaking commands and numbers. No sentence is in two sets."""

import argparse
import random
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from espnet_ext.common.checkpoint import download_snapshot
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import atomic, read_json, seed_of
from espnet_ext.common.parallel import ordered_map
from espnet_ext.common.progress import note, progress
from espnet_ext.data.directory import Entry, write_directory

VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "john": "en/en_US/john/medium/en_US-john-medium",
}
VERBS = ["open", "close", "check", "move", "start", "find"]
THINGS = ["door", "window", "camera", "engine", "channel", "table"]
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# The voices at other speeds, and so at other pitches, stand in for more speakers.
SPEAKERS = [(voice, speed) for voice in VOICES for speed in (95, 105)]


def sentences() -> list[str]:
    chooser = random.Random(0)
    short = [" ".join(words) for words in product(VERBS, THINGS, NUMBERS)]
    long = [f"{start} {number}" for start in short for number in NUMBERS]
    everything = short + chooser.sample(long, 3 * len(short))
    return chooser.sample(everything, len(everything))


@cache
def load_voice(name: str) -> Any:
    try:
        import onnxruntime
        from piper import PiperConfig, PiperVoice
    except ImportError as error:
        raise UserError(
            "the demo needs Piper: pip install piper-tts, or install this package's extra [demo]"
        ) from error
    model = download_snapshot("rhasspy/piper-voices", [f"{VOICES[name]}.onnx*"]) / f"{VOICES[name]}.onnx"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Sentences run side by side instead.
    config = PiperConfig.from_dict(read_json(model.with_suffix(".onnx.json")))
    return PiperVoice(onnxruntime.InferenceSession(model, options), config)


def speak(job: tuple[Path, str, Any, int]) -> None:
    from piper import SynthesisConfig

    file, text, voice, speed = job
    chooser = np.random.default_rng(seed_of(file.name))
    # Piper's own noise can't be seeded, so the variation comes from the pace and from added noise.
    settings = SynthesisConfig(length_scale=chooser.uniform(0.9, 1.15), noise_scale=0, noise_w_scale=0)
    speech = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(f"{text}.", settings)])
    speech = 0.5 * np.pad(speech, voice.config.sample_rate // 20)
    with atomic(file) as scratch:
        soundfile.write(
            scratch, speech + chooser.normal(0, 0.002, len(speech)), voice.config.sample_rate * speed // 100
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datadir", type=Path)
    parser.add_argument("--audio", default="")
    sizes = {"test": 60, "dev": 40, "train": 300}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size, help="utterances")
    args = parser.parse_args()
    audio, pool, missing = Path(args.audio or args.datadir / "audio").absolute(), sentences(), []
    if not all(getattr(args, name) > 0 for name in sizes) or sum(getattr(args, name) for name in sizes) > len(pool):
        raise UserError(f"each set needs a sentence, and the demo's language has {len(pool)} in all")
    sets: dict[str, list[Entry]] = {name: [] for name in sizes}
    for name, entries in sets.items():
        for number in range(getattr(args, name)):
            text, (voice, speed) = pool.pop(), SPEAKERS[number % len(SPEAKERS)]
            file = audio / f"{voice}{speed}-{seed_of(text):015x}.wav"
            entries.append(Entry(file.stem, str(file), text, f"{voice}{speed}"))
            if not file.is_file():
                missing.append((file, text, load_voice(voice), speed))
    note("The demo's speech is synthetic, so its error rates say nothing about real speech.")
    list(progress(ordered_map(speak, missing), "synthesising", len(missing)))
    for name, entries in sets.items():
        write_directory(args.datadir / name, entries)


if __name__ == "__main__":
    main()
