"""Other waveform encoders of transformers, run by transformers itself in float32."""

from collections.abc import Collection

from torch import Tensor

from espnet_ext.common.checkpoint import Checkpoint
from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.data.audio import SAMPLE_RATE
from espnet_ext.tokenizers.encoders.base import Encoder


class AutoModelEncoder(Encoder):
    def __init__(self, checkpoint: Checkpoint, compute: Compute) -> None:
        from transformers import AutoFeatureExtractor, AutoModel

        if "conv_stride" not in checkpoint.config:
            raise UserError(
                f"'{checkpoint.name}' is a {checkpoint.config['model_type']} model; "
                "a checkpoint must be Whisper or read the waveform as wav2vec2 does"
            )
        self.extractor = AutoFeatureExtractor.from_pretrained(checkpoint.folder, trust_remote_code=False)
        model = AutoModel.from_pretrained(checkpoint.folder, dtype="float32", trust_remote_code=False)
        self.model = model.to(compute.device).eval()
        self.depth, self.hop = model.config.num_hidden_layers, model.config.inputs_to_logits_ratio

    def states(self, wave: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        inputs = self.extractor(wave.cpu().numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        output = self.model(inputs.input_values.to(wave.device), output_hidden_states=True)
        states = [*output.hidden_states[: self.depth], output.last_hidden_state]
        return {layer: states[layer][0] for layer in layers}
