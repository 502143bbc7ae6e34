"""A recipe for a user's own corpus, with sizes that fit it."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from espnet_ext.common.errors import UserError
from espnet_ext.data.corpus.items import CorpusOptions
from espnet_ext.data.corpus.preparation import import_corpus
from espnet_ext.data.directory import Entry
from espnet_ext.recipe.shipped import copy_recipe, require_empty

_VIEW_COUNT, _FRAMES_PER_SECOND, _FRAMES_PER_CLUSTER = 3, 50, 100
_CTC_STEPS, _LLM_STEPS, _LLM_BATCH_SIZE = 600, 60, 16
_MAX_SINGLETON_FRACTION, _COMMON_WORD_COUNT = 0.01, 200
_ENGLISH_VIEWS = ["wav2vec2_12", "wav2vec2_slow", "wav2vec2_fast"]
_OTHER_VIEWS = ["whisper_base", "wav2vec2_11", "wav2vec2_10"]


def choose_settings(train: Sequence[Entry], seconds: float, language: str | None) -> dict[str, Any]:
    clusters = int(min(2000, max(8, seconds * _FRAMES_PER_SECOND / _FRAMES_PER_CLUSTER)))
    words = Counter(word for entry in train for word in entry.text.split())
    is_closed_vocabulary = sum(count == 1 for count in words.values()) < _MAX_SINGLETON_FRACTION * words.total()

    def count_epochs(steps: int, batch_size: int, minimum: int, maximum: int) -> int:
        return min(maximum, max(minimum, math.ceil(steps * batch_size / (_VIEW_COUNT * len(train)))))

    settings: dict[str, Any] = {"scoring": {"language": language}} if language else {}
    settings["kmeans"] = {"clusters": clusters, "sample_frames": 200 * clusters}
    if is_closed_vocabulary:
        return settings | {
            "bpe": {"pieces": 2 * clusters},
            "augment": {"non_speech": min(200, len(train))},
            "decoder": {"text_vocabulary": "seen", "draft": {"epochs": count_epochs(_CTC_STEPS, 32, 10, 100)}},
            "train": {"epochs": count_epochs(_LLM_STEPS, _LLM_BATCH_SIZE, 1, 6), "batch_size": _LLM_BATCH_SIZE},
            "search": {"ctc_weight": 0.75},
        }
    ctc_model = {"spelling": "letters", "in_prompt": False, "batch_size": 8, "noise": 0.3, "dropout": 0}
    ctc_model["epochs"] = count_epochs(_CTC_STEPS, 8, 3, 100)
    is_ascii = all(word.isascii() for word, _ in words.most_common(_COMMON_WORD_COUNT))
    is_english = language == "en" if language else is_ascii
    return settings | {
        "bpe": {"pieces": clusters},  # Letters need every unit as a position of its own.
        "augment": {"non_speech": min(800, len(train))},
        "decoder": {"text_vocabulary": "alphabet", "draft": ctc_model},
        "train": {"epochs": 1, "batch_size": _LLM_BATCH_SIZE, "lr": 5e-4, "token_dropout": 0},
        "search": {"ctc_weight": 0.54, "beams": 6},
        "systems": {"multiview": {"of": _ENGLISH_VIEWS if is_english else _OTHER_VIEWS}},
    }


def _format_flags(options: CorpusOptions) -> list[str]:
    """`options` as arguments of prepare-data."""
    flags = [f"--{role}-column={name}" for role, name in options.columns.items()]
    flags += ["--keep-text"] * options.keep_text + ["--resplit"] * options.resplit
    audio_root = options.audio_root and options.audio_root.absolute()
    values = {"audio-root": audio_root, "language": options.language, "encoding": options.encoding}
    return flags + [f"--{name}={value}" for name, value in values.items() if value]


def write_recipe(directory: Path, source: Path, options: CorpusOptions) -> None:
    """Reads the whole corpus first, so that a bad one leaves nothing behind."""
    require_empty(directory)
    corpus = import_corpus(source, options)
    corpus.print_summary(directory / "data")
    train, seconds = corpus.sets["train"], corpus.seconds["train"]
    if not seconds:
        raise UserError(f"none of the sampled training audio of {source} is readable")
    copy_recipe("TEMPLATE", directory)

    (directory / "db.sh").write_text(
        "# shellcheck shell=bash\n# Your corpus, and the options of 'espnet-ext prepare-data' that it needs.\n"
        f"CORPUS={shlex.quote(str(source.absolute()))}\ncorpus_options=({shlex.join(_format_flags(options))})\n"
    )
    config = {"include": "models.yaml", **choose_settings(train, seconds, options.language)}
    (directory / "conf" / "default.yaml").write_text(
        f"# Sized for {len(train)} training utterances, about {seconds / 60:.0f} minutes.\n"
        + yaml.safe_dump(config, sort_keys=False, default_flow_style=None)
    )
