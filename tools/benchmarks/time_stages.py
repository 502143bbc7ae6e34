"""Times the recipe's own stages and `transcribe`, at the paper's shapes with random weights. Prints JSON.

`seconds` is the whole command, with its start-up. Rates leave out loading, compilation and most graph capture.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import yaml
from harness import in_own_process
from inputs import (
    SPEECH_RATE,
    TEXT_RATE,
    cached,
    draw_durations,
    get_large_encoder,
    make_qwen,
    read_transcripts,
    speech,
)

from espnet_ext.data.directory import Utterance
from espnet_ext.data.table import write_table

VIEWS, PIECES = ("hubert", "wavlm", "mms"), 6000


class Recipe:
    def __init__(self, directory: Path, device: str, config: Mapping[str, Any]) -> None:
        self.directory, self.gpu_count = directory, int(device == "cuda")
        shutil.copy(Path(__file__).parents[2] / "egs2/TEMPLATE/asr2/cmd.sh", directory)
        (directory / "config.yaml").write_text(yaml.safe_dump(config))

    def write_set(self, name: str, tables: Mapping[str, Iterable[object]]) -> None:
        for table, values in tables.items():
            write_table(self.directory / "data" / name / table, {f"{name}{i:06d}": v for i, v in enumerate(values)})

    def write_audio_set(self, name: str, part: str, utterances: list[Utterance]) -> None:
        text = read_transcripts(part)
        self.write_set(name, {"wav.scp": [u.source for u in utterances], "text": [text[u.id] for u in utterances]})

    def run_stages(self, first: int, last: int) -> tuple[float, dict[str, float]]:
        """The seconds of the whole command, and of each task of stage `last`, by the line that its job logs."""
        sets = "--train_set", "train", "--valid_set", "dev"
        options = "--config", "config.yaml", "--stage", first, "--stop_stage", last, "--ngpu", self.gpu_count
        command = list(map(str, ("espnet-ext", "recipe", "run", *sets, *options)))
        start, task_starts = time.perf_counter(), dict[str, float]()
        with subprocess.Popen(command, cwd=self.directory, stdout=sys.stderr) as process:
            while process.poll() is None:
                time.sleep(0.02)
                for log in self.directory.glob(f"exp/log/stage{last}.*.log"):
                    for line in log.read_text().splitlines():
                        if line.startswith("building"):
                            task_starts.setdefault(line, time.perf_counter())
        if process.returncode:
            raise SystemExit(f"stages {first} to {last} failed")
        times = pairwise([*task_starts.values(), end := time.perf_counter()])
        return end - start, {task: stop - begin for task, (begin, stop) in zip(task_starts, times, strict=True)}


def sum_durations(utterances: Iterable[Utterance]) -> float:
    return sum(soundfile.info(utterance.source).duration for utterance in utterances)


def get_task_seconds(tasks: Mapping[str, float], text: str) -> float:
    return next(seconds for task, seconds in tasks.items() if text in task)


def time_tokenizing(directory: Path, device: str) -> dict[str, Any]:
    """Stages 3 and 4 with the paper's three encoders. The rate is that of the training set's second part."""
    from espnet_ext.recipe.stages.tokenizers import UnitsOfSet

    layers = zip(VIEWS, ("hubert", "wavlm", "wav2vec2"), (24, 24, 15), strict=True)
    encoders = {view: {"checkpoint": str(get_large_encoder(family)), "layer": layer} for view, family, layer in layers}
    recipe = Recipe(directory, device, {"encoders": encoders, "systems": {"all": {"of": list(VIEWS)}}})
    part_size = UnitsOfSet.gpu_part_size if device == "cuda" else UnitsOfSet.cpu_part_size
    train = list(islice(cycle(speech("train-clean-5")), 2 * part_size + 1))
    recipe.write_audio_set("train", "train-clean-5", train)
    recipe.write_audio_set("dev", "test-clean", speech("test-clean")[:8])
    figures = {"hours": sum_durations(train) / 3600}
    for stage in (2, 3, 4):
        figures[f"stage_{stage}_seconds"], tasks = recipe.run_stages(stage, stage)
    rate = sum_durations(train[part_size:-1]) / get_task_seconds(tasks, "train, part 2 of")
    return figures | {"three_encoders_times_real_time": rate}


def time_decoder(directory: Path, device: str, cuda_graphs: bool) -> dict[str, Any]:
    """Stages 6 and 7 on random units at the paper's token rate. The rates are the second epoch's and last view's."""
    import torch
    from espnet2.train.reporter import Reporter

    tokenizer = {"tokenizer": "precomputed", "tokenizer_conf": {"n_units": PIECES}}
    config = {"tokenizers": {view: dict(tokenizer) for view in VIEWS}, "bpe": {"pieces": PIECES, "sample_units": 1000}}
    config |= {"decoder": {"llm": str(cached("qwen", make_qwen))}, "systems": {"all": {"of": list(VIEWS)}}}
    config |= {"resources": {"cuda_graphs": cuda_graphs}}
    config |= {"train": {"epochs": 2}, "search": {"max_tokens_per_second": TEXT_RATE}}
    recipe, rng, tokens = Recipe(directory, device, config), np.random.default_rng(0), {}
    words = sorted({word for text in read_transcripts("train-clean-5").values() for word in text.split()})
    counts = (2400, 1000) if device == "cuda" else (8, 8)
    for name, part, count in zip(("train", "dev"), ("train-clean-5", "test-clean"), counts, strict=True):
        seconds = draw_durations(part, count, 0)
        sizes = [(round(SPEECH_RATE * length), round(TEXT_RATE * length)) for length in seconds]
        tables = {
            "utt2dur": seconds,
            "text": [" ".join(words[i] for i in rng.integers(len(words), size=n)) for _, n in sizes],
        }
        tables |= {f"units.{v}": [" ".join(map(str, rng.integers(PIECES, size=n))) for n, _ in sizes] for v in VIEWS}
        recipe.write_set(name, tables)
        tokens[name] = len(VIEWS) * sum(2 + speech_size + text_size for speech_size, text_size in sizes)
    recipe.run_stages(2, 5)
    figures = {"stage_6_seconds": recipe.run_stages(6, 6)[0], "tokens_per_epoch": tokens["train"]}
    reporter = Reporter()
    reporter.load_state_dict(
        torch.load(directory / "exp/all/train/checkpoint.pth", "cpu", weights_only=False)["reporter"]
    )
    epochs = reporter.stats
    figures["epoch_seconds"] = [stats["train"]["time"].total_seconds() for stats in epochs.values()]
    figures["tokens_per_second"] = tokens["train"] / figures["epoch_seconds"][-1]
    figures["reserved_gpu_gb"] = 2**30 / 1e9 * epochs[2]["train"].get("gpu_max_cached_mem_GB", 0)
    figures["stage_7_seconds"], tasks = recipe.run_stages(7, 7)
    return figures | {"utterances_per_second": counts[1] / list(tasks.values())[-2]}


def time_speech2text(pack: Path, device: str, files: list[Path]) -> tuple[float, list[str]]:
    from espnet_ext import Speech2Text

    speech2text = Speech2Text.from_pretrained(pack, device=device)
    speech2text(files[:8])
    start = time.perf_counter()
    texts = [transcript.text for transcript in speech2text(files)]
    return time.perf_counter() - start, texts


def time_transcribing(directory: Path, device: str) -> dict[str, Any]:
    """One HuBERT-Large view with either search.

    The decoders memorize the clips, so that posteriors are peaked and hypotheses end; `wer` shows how far that got.
    """
    from rapidfuzz.distance import Levenshtein

    draft = {"spelling": "letters", "in_prompt": False, "epochs": 120, "noise": 0.0, "dropout": 0.0, "width": 256}
    systems = {
        "beam_search": {"train": {"epochs": 3}, "search": {"max_tokens_per_second": TEXT_RATE}},
        "ctc_rescoring": {"decoder": {"draft": draft}, "train": {"epochs": 3}, "search": {"ctc_weight": 0.54}},
    }
    config = {"encoders": {"hubert": {"checkpoint": str(get_large_encoder("hubert")), "layer": 24}}}
    config |= {"bpe": {"pieces": 2000}, "decoder": {"llm": str(cached("qwen", make_qwen))}}
    config |= {"systems": {name: {"method": "single", "of": ["hubert"], **spec} for name, spec in systems.items()}}
    recipe, clips, text = Recipe(directory, device, config), speech("test-clean"), read_transcripts("test-clean")
    recipe.write_audio_set("train", "test-clean", clips[:128])
    recipe.write_audio_set("dev", "test-clean", clips[128:132])
    recipe.run_stages(2, 10)
    many = list(islice(cycle(clips[:128]), 1000))
    recipe.write_audio_set("many", "test-clean", many)
    figures: dict[str, Any] = {"hours": sum_durations(many) / 3600}
    for name in systems:
        pack, commands = directory / "exp" / name / "pack", {}
        with in_own_process() as process:
            seconds, hypotheses = process.submit(time_speech2text, pack, device, [u.source for u in many]).result()
        for label, source in (("one_clip", many[0].source), ("all_clips", directory / "data/many")):
            start = time.perf_counter()
            subprocess.run(
                ["espnet-ext", "transcribe", pack, source, "--device", device], check=True, capture_output=True
            )
            commands[f"command_{label}_seconds"] = time.perf_counter() - start
        pairs = [(text[u.id].split(), words.split()) for u, words in zip(many, hypotheses, strict=True)]
        word_count = sum(len(reference) for reference, _ in pairs)
        figures[name] = commands | {
            "times_real_time": 3600 * figures["hours"] / seconds,
            "words_over_reference": sum(len(words) for _, words in pairs) / word_count,
            "wer": 100 * sum(Levenshtein.distance(*pair) for pair in pairs) / word_count,
        }
    return figures


def main() -> None:
    steps = {"tokenize": time_tokenizing, "decoder": time_decoder, "transcribe": time_transcribing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"], help="on a CPU this takes hours")
    parser.add_argument("--only", nargs="+", choices=list(steps), default=list(steps))
    parser.add_argument("--cuda-graphs", action="store_true", help="as resources.cuda_graphs")
    args = parser.parse_args()
    steps["decoder"] = partial(time_decoder, cuda_graphs=args.cuda_graphs)
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    for name in args.only:
        with tempfile.TemporaryDirectory() as directory:
            figures = json.dumps({name: steps[name](Path(directory), args.device)})
        print(json.dumps(json.loads(figures, parse_float=lambda text: float(f"{float(text):.4g}"))), flush=True)


if __name__ == "__main__":
    main()
