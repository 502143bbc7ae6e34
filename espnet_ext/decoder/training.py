"""One decoder's training: its inputs, the model built for them, and what is stored at the end."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from espnet_ext.common.checkpoint import LLM_FILES, find_checkpoint
from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import write_json
from espnet_ext.data.table import write_table
from espnet_ext.decoder.draft import DraftedSpeech
from espnet_ext.decoder.draft_training import train_drafter
from espnet_ext.decoder.examples import Batches, Epoch, SetFiles, TokenizedSet
from espnet_ext.decoder.model import SpeechLlm
from espnet_ext.decoder.options import DecoderOptions, TrainOptions
from espnet_ext.decoder.spelling import spelling_of, uses_letters
from espnet_ext.decoder.stored import context_of, save_decoder
from espnet_ext.decoder.text import TextCodec, is_upper_case
from espnet_ext.training.base import Training
from espnet_ext.training.checkpoints import Checkpoints
from espnet_ext.views.sampler import SamplerName
from espnet_ext.views.view import View, Vocabulary

_RATE_MARGIN = 1.5


@dataclass(frozen=True)
class TrainingJob:
    views: list[View]
    sampler: SamplerName
    decoder: DecoderOptions
    train: TrainOptions
    seed: int
    precision: str
    train_files: SetFiles
    valid_files: SetFiles
    token_vectors: Mapping[str, NDArray[np.float32]]


def make_optimizer(model: SpeechLlm, options: TrainOptions) -> torch.optim.Optimizer:
    others = [value for name, value in model.named_parameters() if not name.startswith("speech.")]
    speech = [value for value in model.speech.parameters() if value.requires_grad]
    groups = [
        {"params": others, "peak_lr": options.lr},
        {"params": speech, "peak_lr": options.embedding_lr or options.lr},
    ]
    return torch.optim.AdamW(groups, options.lr, weight_decay=options.weight_decay, fused=True)


class DecoderTraining(Training):
    rates = "train.lr and train.embedding_lr"

    def __init__(self, job: TrainingJob) -> None:
        self.job, self.llm = job, find_checkpoint(job.decoder.llm, LLM_FILES)
        self.codec = TextCodec(self.llm, is_upper_case(SetFiles.column(job.train_files.text)))
        self.corpus, valid = TokenizedSet(job.train_files, self.codec), TokenizedSet(job.valid_files, self.codec)
        sizes = {name: len(stream.counts) for name, stream in self.corpus.streams.items()}
        if not self.corpus.text_lengths.any():
            raise UserError("the training transcripts are all empty")
        self.vocabulary = Vocabulary.of(job.views, sizes)
        self.vectors = {name: torch.from_numpy(block) for name, block in job.token_vectors.items()}
        self.batches: dict[str, Batches] = {}
        self.dropped: dict[str, str] = {}
        for mode, corpus in (("train", self.corpus), ("valid", valid)):
            unusable = corpus.unusable(job.views, job.train, context_of(self.llm))
            usable = np.delete(np.arange(len(corpus.ids)), list(unusable))
            if len(usable) == 0:
                raise UserError(f"no {mode} utterance is usable: {'; '.join(sorted(set(unusable.values())))}")
            logging.info(f"{mode}: {len(usable)} utterances used, {len(unusable)} dropped for their length")
            self.dropped |= {corpus.ids[index]: f"{mode}: {reason}" for index, reason in unusable.items()}
            views, sampler = (job.views, job.sampler) if mode == "train" else (list(dict.fromkeys(job.views)), "all")
            dropout = job.train.token_dropout if mode == "train" else 0
            self.batches[mode] = Batches(
                corpus, usable, views, self.vocabulary, sampler, job.train.batch_size, job.seed, dropout
            )

    def build_model(self, device: str) -> SpeechLlm:
        seen = np.flatnonzero(np.bincount(self.corpus.text_values))
        output_ids = torch.from_numpy(self.codec.output_ids(self.job.decoder.text_vocabulary, seen))
        letters = uses_letters(self.job.decoder)
        symbols = self.codec.letters(SetFiles.column(self.job.train_files.text)) if letters else seen
        spelling = spelling_of(self.job.decoder, symbols, self.codec)
        compute = Compute.choose(device, self.job.precision)
        return SpeechLlm(
            self.llm, self.job.decoder, self.vocabulary, self.vectors, output_ids, spelling, self.codec.end, compute
        )

    def build_optimizer(self, model: SpeechLlm) -> torch.optim.Optimizer:
        return make_optimizer(model, self.job.train)

    def epoch(self, mode: str, number: int) -> Epoch:
        batches, draft = self.batches[mode], self.job.decoder.draft
        if draft and not draft.in_prompt:  # Every view is the same to the LLM, so it reads each transcript once.
            sampled = batches.usable[np.unique(batches.of_epoch(number).pairs[:, 0])]
            batches = replace(batches, usable=sampled, views=[()], sampler="all")
        return batches.of_epoch(number)

    def prepare(self, model: SpeechLlm, directory: Path, checkpoint_seconds: float) -> None:
        """Trains the drafter, or goes on from what `directory` has from before a kill.

        Every rank resumes and trains one, so that none waits past a timeout. ESPnet then gives them the first rank's.
        """
        if not isinstance(model.speech, DraftedSpeech) or not self.job.decoder.draft:
            return
        saving = Checkpoints(directory / "resume_draft.pth", checkpoint_seconds)
        train_drafter(model.speech, self.batches["train"], self.vectors, self.job.decoder.draft, model.compute, saving)

    def save(self, model: SpeechLlm, directory: Path) -> None:
        """Stores the last epoch's weights, the utterances left out, and the curves."""
        usable = self.batches["train"].usable
        seconds = self.corpus.seconds[usable]
        rates = self.corpus.text_lengths[usable] / np.maximum(seconds, 1)
        facts = {
            "llm": self.llm.record(),
            "options": self.job.decoder.plain(),
            "blocks": self.vocabulary.blocks,
            "upper_case": self.codec.upper_case,
            "tokens_per_second": round(_RATE_MARGIN * float(np.quantile(rates, 0.999)), 3),
            "usual_seconds": round(float(np.quantile(seconds, 0.9)), 3),
        }
        speech = model.speech.exported() | {
            "output_ids": model.output_ids,
            "symbols": torch.from_numpy(model.spelling.symbols),
        }
        save_decoder(directory / "model", facts, model.adapter, speech)
        write_table(directory / "dropped", self.dropped)
        epochs = torch.load(directory / "checkpoint.pth", map_location="cpu", weights_only=False)["reporter"]["stats"]
        curves = [
            {"epoch": epoch} | {f"{mode}_{key}": float(stats[mode][key]) for mode in stats for key in ("loss", "acc")}
            for epoch, stats in epochs.items()
        ]
        write_json(directory / "curves.json", curves)
