"""One StableToken's training: its inputs, the model built for them, and what is stored at the end."""

import logging
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from espnet_ext.common.checkpoint import find_checkpoint
from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import seed_of, write_json
from espnet_ext.data.audio import SAMPLE_RATE
from espnet_ext.data.table import write_table
from espnet_ext.tokenizers.base import Corpus
from espnet_ext.tokenizers.stable.examples import SpokenEpoch, WhisperText
from espnet_ext.tokenizers.stable.layout import save_layout
from espnet_ext.tokenizers.stable.model import VotingWhisper
from espnet_ext.tokenizers.stable.options import WHISPER_FILES, StableOptions, StableTrainOptions
from espnet_ext.tokenizers.stable.warm_start import warm_start
from espnet_ext.training.base import Training
from espnet_ext.training.checkpoints import Checkpoints

READER = "reader.safetensors"
_WHISPER_SECONDS = 30
_SAMPLE = 24  # Utterances that set the scale of the states, and on which the loss is watched.


@dataclass(frozen=True)
class StableJob:
    options: StableOptions
    corpus: Corpus
    dtype: torch.dtype

    @property
    def seed(self) -> int:
        return self.corpus.seed

    @property
    def train(self) -> StableTrainOptions:
        return self.options.train


class StableTraining(Training):
    rates = "the tokenizer's train.lr and train.new_lr"

    def __init__(self, job: StableJob) -> None:
        self.job, self.whisper, corpus = job, find_checkpoint(job.options.whisper, WHISPER_FILES), job.corpus
        self.text, self.spoken, self.dropped = WhisperText(self.whisper, job.options.language), [], {}
        for utterance in corpus.utterances:
            if (transcript := corpus.text.get(utterance.id)) is None:
                raise UserError(f"StableToken learns from transcripts, and '{utterance.id}' has none")
            seconds = corpus.seconds.get(utterance.id) or len(utterance.load()) / SAMPLE_RATE
            if seconds > _WHISPER_SECONDS or len(self.text.encode(transcript)) >= self.text.most_tokens:
                self.dropped[utterance.id] = f"past Whisper's {_WHISPER_SECONDS} s or {self.text.most_tokens} tokens"
            else:
                self.spoken.append((utterance, seconds, transcript))
        if not self.spoken:
            raise UserError(f"no training utterance is usable: each is {next(iter(self.dropped.values()))}")
        logging.info(f"{len(self.spoken)} utterances used, {len(self.dropped)} dropped for their length")

    def build_model(self, device: str) -> VotingWhisper:
        return VotingWhisper(self.whisper, self.job.options, Compute(torch.device(device), self.job.dtype))

    def build_optimizer(self, model: VotingWhisper) -> torch.optim.Optimizer:
        options, trained = self.job.train, {n: p for n, p in model.named_parameters() if p.requires_grad}
        groups = [
            {"params": [p for name, p in trained.items() if name.startswith("whisper.") == pretrained], "peak_lr": lr}
            for pretrained, lr in ((True, options.lr), (False, options.new_lr or options.lr))
        ]
        return torch.optim.AdamW(groups, options.lr, (0.9, 0.98), weight_decay=options.weight_decay, fused=True)

    def epoch(self, mode: str, number: int) -> SpokenEpoch:
        shuffled = random.Random(seed_of(self.job.seed, number)).sample(self.spoken, len(self.spoken))
        spoken = shuffled[: self.job.train.utterances] if mode == "train" else self.spoken[:_SAMPLE]
        return SpokenEpoch(spoken, self.text, self.job.train.batch_size, self.job.seed, number)

    def prepare(self, model: VotingWhisper, directory: Path, checkpoint_seconds: float) -> None:
        if self.job.train.frozen_decoder:  # Only now, since ESPnet casts a new model to float32.
            model.whisper.model.decoder.to(self.job.dtype)
        utterances = [utterance for utterance, _, _ in self.spoken]
        model.standardise_by([utterance.load() for utterance in utterances[:_SAMPLE]])
        if options := self.job.options.warm_start:
            saving = Checkpoints(directory / "resume_warm_start.pth", checkpoint_seconds)
            warm_start(model, utterances, options, self.job.seed, saving)

    def save(self, model: VotingWhisper, directory: Path) -> None:
        """The tokenizer goes beside `directory`. The rest, which reads its tokens as text, stays in it."""
        encoder, layer = model.whisper.model.encoder.state_dict(), self.job.options.layer
        save_layout(directory.parent / "tokenizer", self.whisper.config, layer, encoder, *model.voters())
        trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
        trained |= {"mean": model.mean, "spread": model.spread}
        save_file({name: value.detach().cpu() for name, value in trained.items()}, directory / READER)
        write_json(directory / "whisper.json", self.whisper.record())
        write_table(directory / "dropped", self.dropped)
