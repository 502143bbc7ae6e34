"""Trains StableToken and its one-voter ablation on train-clean-5, or reuses them, and measures both.

LIBRISPEECH is the folder that holds LibriSpeech/. NOISE has clips in a subfolder for each kind, as ESC-10 does: every
second kind is held out of training. Without it, the two conditions of real noise are left out.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness import CACHE

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.common.parallel import cores
from espnet_ext.common.progress import progress
from espnet_ext.data.directory import Utterance
from espnet_ext.data.noise import Perturbation, clips_of, noise_kinds
from espnet_ext.data.normalize import normalize
from espnet_ext.robustness.benchmark import Settings, run_benchmark, speech_in
from espnet_ext.robustness.measure import perturbed, word_errors
from espnet_ext.robustness.subjects import Subjects
from espnet_ext.tokenizers.encoders.pool import EncoderPool
from espnet_ext.tokenizers.registry import load_tokenizer
from espnet_ext.tokenizers.stable.reader import TokenReader

RECIPE = Path(__file__).parents[2] / "egs2/librispeech/asr2"
ABLATIONS = ["no_consensus", "no_noise", "voters3", "voters7"]


def train(names: list[str], args: argparse.Namespace, unseen: list[str]) -> None:
    noise = json.dumps({"folder": str(args.noise.absolute()), "unseen": unseen} if args.noise else {})
    options = {
        "config": "conf/stabletoken_cpu.yaml",
        "systems": " ".join(names),
        "stop_stage": 3,
        "test_sets": args.set,
    }
    options |= {"nj": min(cores(), len(names))}
    options |= {f"{name}dir": args.work.absolute() / name for name in ("data", "dump", "exp")}
    changes = [f"tokenizers.{name}.tokenizer_conf.noise={noise}" for name in names]
    command = [RECIPE / "run.sh", *(f"--{name}={value}" for name, value in options.items()), "--set", *changes]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise UserError("the recipe failed")


def own_errors(folder: Path, settings: Settings) -> dict[str, Any]:
    """The WER through the tokenizer's own Whisper decoder, on clean speech and in unseen noise at each SNR."""
    compute, (utterances, text) = Compute.choose(settings.device), speech_in(settings, True)
    tokenizer = load_tokenizer(folder, EncoderPool(compute))
    reader = TokenReader(folder, tokenizer.config, compute)

    def errors(noise: Perturbation | None) -> dict[str, Any]:
        def read(one: Utterance) -> str:
            wave = perturbed(one.load(), one.id, noise, settings.seed) if noise else one.load()
            return normalize(reader(tokenizer.encode(wave)))

        heard = progress(compute.map(read, utterances), "reading tokens", len(utterances))
        return word_errors({one.id: text[one.id] for one in utterances}, heard)

    clips = clips_of(settings.noise, settings.unseen) if settings.noise else []
    noises = [Perturbation("real" if clips else "pink", snr, clips) for snr in settings.snrs]
    return errors(None) | {"in_noise": [{"snr": noise.level, **errors(noise)} for noise in noises]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--ablations", nargs="*", choices=ABLATIONS, help="train and measure these too (default: all)")
    parser.add_argument("--noise", type=Path, default=os.environ.get("NOISE") or None)
    parser.add_argument("--set", default="test_clean", help="the set to measure on")
    parser.add_argument("--utterances", type=int, help="measure on a seeded sample")
    parser.add_argument("--snr", type=float, nargs="+", default=[], help="also the WER in noise at these levels")
    parser.add_argument("--work", type=Path, default=CACHE / "stabletoken", help="where the models are kept")
    args = parser.parse_args()
    names = ["full", "single", *([] if args.ablations is None else args.ablations or ABLATIONS)]
    unseen = list(noise_kinds(args.noise))[::2] if args.noise else []
    train(names, args, unseen)
    folders = {name: args.work / "dump/tokenizers" / name / "model" for name in names}
    settings = Settings([args.work / "data" / args.set], args.noise, unseen, args.snr, utterances=args.utterances)
    found = run_benchmark(Subjects.of([*map(str, folders.values())], Path("exp")), settings)
    figures = {name: found["tokenizers"][name] | own_errors(folder, settings) for name, folder in folders.items()}
    figures |= {"ued_ratio": figures["full"]["ued"] / figures["single"]["ued"], "set": args.set}
    figures |= {key: found[key] for key in ("utterances", "levels", "seen", "unseen")}
    print(json.dumps(figures) if args.json else "\n".join(f"{key}: {value}" for key, value in figures.items()))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
