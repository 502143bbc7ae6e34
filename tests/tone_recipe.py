"""A recipe that small random models can really learn: each word is a tone."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import torch
import yaml
from commands import cli, shell
from rapidfuzz.distance import Levenshtein

from espnet_ext import Speech2Text
from espnet_ext.recipe import preflight, rounds
from espnet_ext.recipe.run import Run, RunOptions

ON_GPU = torch.cuda.is_available()  # As run.sh and the commands choose.
PITCHES = {"one": 300, "two": 700, "three": 1500, "four": 3000}


def say(words, random):
    time = np.arange(2400) / 16000
    gap = np.zeros(1200)
    parts = [part for word in words for part in (0.4 * np.sin(2 * np.pi * PITCHES[word] * time), gap)]
    wave = np.concatenate([gap, *parts])
    return wave + random.normal(0, 0.003, len(wave))


def write_corpus(folder):
    random, rows = np.random.default_rng(0), ["path,text,speaker,split"]
    folder.mkdir(parents=True)
    for number, split in enumerate(["train"] * 64 + ["dev"] * 10 + ["test"] * 10):
        words = random.choice(list(PITCHES), random.integers(1, 4))
        soundfile.write(folder / f"u{number:02d}.wav", say(words, random), 16000)
        rows.append(f"u{number:02d}.wav,{' '.join(words)},s{number // 5:02d},{split}")
    (folder / "manifest.csv").write_text("\n".join(rows))
    return folder / "manifest.csv"


class ToneRecipe:
    def __init__(self, folder):
        self.folder, self.exp, self.pack = folder, folder / "exp", folder / "exp/multiview/pack"

    @classmethod
    def create(cls, folder, llm, encoders):
        assert cli("new-recipe", folder, "--from", write_corpus(folder.parent / "my corpus")).status == 0
        config = {
            "encoders": {name: {"checkpoint": path, "layer": 1} for name, path in encoders.items()},
            "kmeans": {"clusters": 24, "standardize": True},
            "bpe": {"pieces": 48},
            "decoder": {"llm": llm, "text_vocabulary": "seen", "embedding_init": "centroids"},
            "train": {"epochs": 12, "lr": 1e-2, "embedding_lr": 1e-2, "batch_size": 32},
            "search": {"repetition_penalty": 1.0},
            "systems": {"multiview": {"of": list(encoders)}},
        }
        config["decoder"] |= {"draft": {"epochs": 15, "width": 32, "layers": 1, "noise": 0.3, "lr": 2e-2}}
        config["decoder"] |= {"lora_targets": ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"]}
        (folder / "conf/default.yaml").write_text(yaml.safe_dump(config))
        return cls(folder)

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder, symlinks=True)
        return ToneRecipe(folder)

    def run_sh(self, *arguments, **variables):
        return shell(self.folder / "run.sh", *arguments, **variables)

    def run(self, *overrides, **options):
        """Stages 2 onward in this process, which spares their start-up. Returns what was built."""
        usual = {"train_set": "train", "valid_set": "dev", "test_sets": ["test"], "ngpu": int(ON_GPU)}
        options = RunOptions(recipe=self.folder, config="conf/default.yaml", overrides=overrides, **usual | options)
        before = self.manifests()
        with contextlib.chdir(self.folder), mock.patch.dict(os.environ):
            preflight.check_tools(Run(options))
            for stage in range(preflight.begin(Run(options)), options.stop_stage + 1):
                while found := rounds.next_round(Run.last_in(self.folder / options.expdir), stage):
                    for job in range(found[0]):
                        rounds.work(found[1], job + 1)
        return {name for name, stamp in self.manifests().items() if before.get(name) != stamp}

    def manifests(self):
        files = (file for file in self.folder.rglob("manifest.json") if "superseded" not in file.parts)
        return {str(file.parent.relative_to(self.folder)): file.stat().st_mtime_ns for file in files}

    def results(self, expdir="exp"):
        rows = json.loads(Path(self.folder, expdir, "results.json").read_text())
        return {(row["system"], row["view"], row["set"]): row for row in rows}

    def measure_wer(self, view):
        """The packed model's WER on 399 new words. The test set has 22, where one word is 4.5 points."""
        rng = np.random.default_rng(1)
        references = [rng.choice(list(PITCHES), 1 + index % 3).tolist() for index in range(200)]
        transcripts = Speech2Text.from_pretrained(self.pack, view)([say(words, rng) for words in references])
        errors = sum(
            Levenshtein.distance(a, b.text.lower().split()) for a, b in zip(references, transcripts, strict=True)
        )
        return 100 * errors / sum(map(len, references))

    def decodes(self, expdir="exp"):
        files = [
            *Path(self.folder, expdir).glob("*/decode/*/*/text"),
            *Path(self.folder, expdir).glob("*/decode/*/*/confidence"),
        ]
        assert files
        return {str(file.relative_to(self.folder / expdir)): file.read_text() for file in files}
