"""A trained StableToken's own text decoder, which shows how much of the words its tokens keep."""

from pathlib import Path

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from espnet_ext.common.checkpoint import check_digest, find_checkpoint, read_tensors
from espnet_ext.common.compute import Compute
from espnet_ext.common.files import read_json
from espnet_ext.tokenizers.base import TRAINING_FOLDER, Units
from espnet_ext.tokenizers.stable.examples import FRAMES_A_SECOND
from espnet_ext.tokenizers.stable.model import VotingWhisper
from espnet_ext.tokenizers.stable.options import WHISPER_FILES, StableOptions
from espnet_ext.tokenizers.stable.training import READER
from espnet_ext.tokenizers.stable.voting import codes_of

_TOKENS_A_SECOND, _SPARE_TOKENS = 5, 5
_LOOP = 4  # No run of this many tokens is written twice: on long utterances Whisper loses its place and loops.


class TokenReader:
    def __init__(self, directory: Path, options: StableOptions, compute: Compute) -> None:
        record = read_json(directory / TRAINING_FOLDER / "whisper.json")
        whisper = find_checkpoint(record["name"], WHISPER_FILES, record["revision"])
        check_digest(record, whisper.digest)
        self.model = VotingWhisper(whisper, options, compute).to(compute.device).eval()
        self.model.load_state_dict(read_tensors(directory / TRAINING_FOLDER / READER), strict=False)
        self.model.whisper.model.decoder.to(compute.dtype)
        end, start = self.model.text.end, self.model.text.prompt[0]
        self.model.whisper.generation_config = GenerationConfig(
            eos_token_id=end, pad_token_id=end, decoder_start_token_id=start, no_repeat_ngram_size=_LOOP
        )

    @torch.inference_mode()
    def __call__(self, units: Units) -> str:
        """The text of an utterance, 30 s at a time."""
        window = len(self.model.original.positions) // 2
        tokens = torch.tensor(units, dtype=torch.long, device=self.model.compute.device)
        return " ".join(map(self._read, tokens.tensor_split(-(-len(tokens) // window))))

    def _read(self, tokens: torch.Tensor) -> str:
        model, text = self.model, self.model.text
        encoded = model.encoded(codes_of(tokens, model.options.bits))[0].to(model.compute.dtype)
        limit = min(text.most_tokens, len(tokens) * _TOKENS_A_SECOND // FRAMES_A_SECOND + _SPARE_TOKENS)
        written = GenerationMixin.generate(
            model.whisper,
            encoder_outputs=BaseModelOutput(last_hidden_state=encoded[None]),
            max_new_tokens=limit,
            decoder_input_ids=torch.tensor([text.prompt], device=tokens.device),
        )
        return text.decode(written[0].tolist())
