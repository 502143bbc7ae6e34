"""Time and memory of the steps that grow with the corpus, on generated data of LibriSpeech's shape.

Each step runs the recipe's own code in a process of its own. Models are left out: see the other benchmarks.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import soundfile
from harness import in_own_process

from espnet_ext.common.checkpoint import LLM_FILES, find_checkpoint
from espnet_ext.common.files import write_lines
from espnet_ext.common.parallel import cores
from espnet_ext.data.sequences import Ints, Sequences, write_sequences
from espnet_ext.data.table import read_table, read_text
from espnet_ext.recipe import preflight, rounds
from espnet_ext.recipe.plan import plan
from espnet_ext.recipe.run import Run, RunOptions
from espnet_ext.scoring.metric import Metric
from espnet_ext.scoring.rover import Voting, read_decode, rover, write_decode
from espnet_ext.scoring.sclite import pairs_of
from espnet_ext.scoring.score import Rate, write_score
from espnet_ext.views.stream import BpeOptions, Stream, train_stream

VIEWS, LLM = "abc", "HuggingFaceTB/SmolLM2-135M"
WORDS, FRAMES, UNITS, WORD_ERRORS = 33, 615, 2000, 0.04  # The means of LibriSpeech's training utterances.
TEST_WORDS = 19  # The mean of its dev and test utterances, which are the kind that is combined and scored.
SEGMENT_SECONDS, SEGMENTS_A_FILE, DEV, BLOCK = 0.1, 1000, 100, 5000


def key_of(number: int) -> str:
    return f"{number // SEGMENTS_A_FILE:05d}-{number:08d}"


def blocks(count: int) -> Iterator[range]:
    return (range(start, min(start + BLOCK, count)) for start in range(0, count, BLOCK))


def sentences(count: int, mean: int, view: int | None = None) -> Iterator[tuple[str, list[str]]]:
    """Transcripts with Zipf's frequencies, or one view's faulty copy of them."""
    spelling = np.random.default_rng(0)
    words = np.array(
        ["".join(spelling.choice(list("ETAOINSHRDLU"), 2 + rank.bit_length() // 3)) for rank in range(50_000)]
    )
    for block in blocks(count):
        random = np.random.default_rng(block.start)
        lengths = random.integers(1, 2 * mean, len(block))
        ranks = (len(words) ** random.random(lengths.sum())).astype(int)
        if view is not None:
            ranks = np.where(
                np.random.default_rng([block.start, view + 1]).random(len(ranks)) < WORD_ERRORS, view, ranks
            )
        yield from zip(
            map(key_of, block), map(np.ndarray.tolist, np.split(words[ranks], lengths.cumsum()[:-1])), strict=True
        )


def units(count: int) -> Iterator[tuple[str, Ints]]:
    """Short runs that recur, as phones do, so that BPE has pairs to merge."""
    random = np.random.default_rng(0)
    phones = random.integers(UNITS, size=(3000, 5))[:, [0, 1, 1, 2, 3, 3, 4]].astype("u2")
    for block in blocks(count):
        lengths = random.integers(1, 2 * FRAMES // phones.shape[1], len(block))
        chosen = phones[(len(phones) ** random.random(lengths.sum())).astype(int)]
        yield from zip(
            map(key_of, block), (own.ravel() for own in np.split(chosen, lengths.cumsum()[:-1])), strict=True
        )


def generate(folder: Path, count: int) -> None:
    """Audio is short segments, since reading it takes a time that depends on the disk and the codec alone."""
    for seed, (name, size) in enumerate({"train": count, "dev": DEV}.items()):
        data, audio = folder / "data" / name, folder / f"{name}.wav"
        soundfile.write(audio, np.random.default_rng(seed).normal(0, 0.1, 16000 * 101), 16000)
        write_lines(data / "wav.scp", (f"{file:05d} {audio}" for file in range(-(-size // SEGMENTS_A_FILE))))
        starts = ((key_of(n), n % SEGMENTS_A_FILE * SEGMENT_SECONDS) for n in range(size))
        write_lines(data / "segments", (f"{key} {key[:5]} {at:.1f} {at + SEGMENT_SECONDS:.1f}" for key, at in starts))
        write_lines(data / "utt2spk", (f"{key} {key[:5]}" for key in map(key_of, range(size))))
        write_lines(data / "text", (" ".join([key, *words]) for key, words in sentences(size, WORDS)))
    encoders = {view: {"upstream": "hubert", "layer": layer} for layer, view in enumerate(VIEWS)}
    config = {"encoders": encoders, "decoder": {"llm": LLM}, "systems": {"multiview": {"of": list(VIEWS)}}}
    write_lines(folder / "config.yaml", [json.dumps(config)])
    write_sequences(folder / "units", units(count), UNITS)
    for number, view in enumerate(VIEWS):
        heard = partial(sentences, count, TEST_WORDS, number)
        write_lines(folder / view / "text", (" ".join([key, *words]) for key, words in heard()))
        sure = (" ".join([key, *(f"0.{len(word)}54321" for word in words)]) for key, words in heard())
        write_lines(folder / view / "confidence", sure)
    write_lines(folder / "reference", (" ".join([key, *words]) for key, words in sentences(count, TEST_WORDS)))


def run_in(folder: Path) -> Run:
    os.chdir(folder)
    return Run(RunOptions(recipe=folder, config=Path("config.yaml"), train_set="train", valid_set="dev", stop_stage=2))


def validation(folder: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # Threads pay for decoding audio, of which these segments have next to none.
    preflight.begin(run_in(folder))
    while found := rounds.next_round(Run.last_in(folder / "exp"), 2):
        rounds.work(found[1], 1)


def planning(folder: Path) -> None:
    """What every run and `status` begin with: a look at all inputs, and the state of all ten stages."""
    assert {artifact.stage for artifact in plan(run_in(folder)) if artifact.built} == {2}


def bpe(folder: Path) -> None:
    """One view. The others are as much work again, in jobs of their own."""
    source = Sequences(folder / "units")
    shuffled = ([source[i]] for i in np.random.default_rng(0).permutation(len(source)))
    train_stream(shuffled, [UNITS], BpeOptions(), folder / "bpe")
    Stream(folder / "bpe").write_tokens([source], folder / "tokens")


def training_start(folder: Path) -> None:
    """Reads and tokenizes the transcripts, samples an epoch, and renders its first batches."""
    from espnet_ext.decoder.examples import SetFiles
    from espnet_ext.decoder.options import DecoderOptions, TrainOptions
    from espnet_ext.decoder.training import DecoderTraining, TrainingJob

    checked, views = folder / "dump/sets/train", [(f"<{view}>", view) for view in VIEWS]
    files = SetFiles(checked / "text", checked / "utt2dur", dict.fromkeys(VIEWS, folder / "tokens"))
    dev = SetFiles(folder / "dump/sets/dev/text", folder / "dump/sets/dev/utt2dur", {v: folder / "dev" for v in VIEWS})
    write_sequences(folder / "dev", units(DEV), UNITS)
    job = TrainingJob(views, "all", DecoderOptions(llm=LLM), TrainOptions(), 0, "auto", files, dev, {})
    epoch = DecoderTraining(job).epoch("train", 1)
    assert all(epoch[step] for step in range(100))


def sampling(folder: Path) -> None:
    from espnet_ext.views.sampler import sample_pairs

    for epoch in range(5):
        sample_pairs("all", len(Sequences(folder / "units")), len(VIEWS), 0, epoch)


def voting(folder: Path) -> None:
    decodes = [read_decode(folder / view / "text", folder / view / "confidence") for view in VIEWS]
    write_decode(folder / "rover", rover(decodes, Voting("avgconf", 0.5, 0.5)))


def word_scoring(folder: Path, rate: Rate = "wer") -> None:
    text, speakers = read_table(folder / "reference"), read_table(folder / "data/train/utt2spk")
    write_score(pairs_of(text, read_text(folder / "a/text"), speakers), rate, Metric(), folder / rate)


def character_scoring(folder: Path) -> None:
    word_scoring(folder, "cer")


STEPS = {
    step.__name__: step
    for step in (validation, planning, bpe, sampling, training_start, voting, word_scoring, character_scoring)
}


def timed(name: str, folder: Path) -> tuple[float, int]:
    """Seconds, and this process's peak in bytes."""
    sys.stdout, start = sys.stderr, time.perf_counter()
    STEPS[name](folder)
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.perf_counter() - start, 1024 * int(kilobytes)


def summed_peak(worker: psutil.Process, step: Future) -> int:
    """The most that the worker and SCTK's programs held together. A child that has yet to start one is the worker."""
    peak = 0
    while wait([step], 0.5).not_done:
        with suppress(psutil.NoSuchProcess):
            programs = [child for child in worker.children() if child.name() in ("sclite", "rover")]
            peak = max(peak, sum(process.memory_info().rss for process in (worker, *programs)))
    return peak


def measured(name: str, folder: Path) -> dict[str, float]:
    with in_own_process() as process:
        worker = psutil.Process(process.submit(os.getpid).result())
        together = summed_peak(worker, step := process.submit(timed, name, folder))
        seconds, own = step.result()
    return {"seconds": round(seconds, 1), "memory_gb": round(max(own, together) / 1e9, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--utterances", type=int, nargs="+", default=[281_000, 2_810_000])
    parser.add_argument("--without", nargs="+", default=[], choices=list(STEPS)[-3:], help="skip these")
    args = parser.parse_args()
    find_checkpoint(LLM, LLM_FILES)
    sizes: dict[int, dict[str, dict[str, float]]] = {}
    for count in args.utterances:
        with tempfile.TemporaryDirectory() as scratch:
            generate(Path(scratch), count)
            for name in (name for name in STEPS if name not in args.without):
                sizes.setdefault(count, {})[name] = measured(name, Path(scratch))
                print(count, name, sizes[count][name], file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps({"utterances": sizes, "hardware": {"threads": cores()}}))


if __name__ == "__main__":
    main()
