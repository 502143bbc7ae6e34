"""The confusion network's CTC search against pyctcdecode and torchaudio's decoder, all without a language model.

The posteriors are wav2vec2-base-960h's, on dev-other. Every contender keeps 16 hypotheses: we do in each slot.
"""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from harness import Contender, arguments, race, report
from inputs import cached, read_transcripts, speech
from rapidfuzz.distance import Levenshtein

MODEL, UTTERANCES, BEAM_SIZE, PRUNING_BEAM = "facebook/wav2vec2-base-960h", 40, 16, 12


def compute_posteriors(directory: Path) -> None:
    import torch
    from transformers import AutoModelForCTC, AutoProcessor

    model, processor = AutoModelForCTC.from_pretrained(MODEL), AutoProcessor.from_pretrained(MODEL)
    directory.mkdir(exist_ok=True)
    for utterance in speech("dev-other")[:UTTERANCES]:
        with torch.inference_mode():
            logits = model(processor(utterance.load(), sampling_rate=16000, return_tensors="pt").input_values).logits
        np.save(directory / utterance.id, logits[0].log_softmax(1).numpy())
    (directory / "labels").write_text("\n".join(processor.tokenizer.convert_ids_to_tokens(range(logits.shape[2]))))


def load_posteriors(directory: Path) -> tuple[list[Any], list[str]]:
    return [np.load(file) for file in sorted(directory.glob("*.npy"))], (directory / "labels").read_text().split()


def ours(directory: Path) -> Contender:
    from espnet_ext.decoder.best_path import ctc_greedy_search
    from espnet_ext.decoder.confusion_network import build_confusion_network

    posteriors, labels = load_posteriors(directory)

    def decode(log_probs: Any) -> str:
        network = build_confusion_network(
            [log_probs], [ctc_greedy_search(log_probs)], np.array(labels) == "|", BEAM_SIZE
        )
        return "".join(labels[label] for slot in network for label in next(iter(slot)))

    return Contender(lambda: list(map(decode, posteriors)))


def run_pyctcdecode(directory: Path) -> Contender:
    from pyctcdecode import build_ctcdecoder

    posteriors, labels = load_posteriors(directory)
    decoder = build_ctcdecoder(labels)
    return Contender(lambda: [decoder.decode(x, BEAM_SIZE, -PRUNING_BEAM, -PRUNING_BEAM) for x in posteriors])


def run_torchaudio(directory: Path) -> Contender:
    import torch
    from torchaudio.models.decoder import ctc_decoder

    posteriors, labels = load_posteriors(directory)
    settings = {"beam_size": BEAM_SIZE, "beam_size_token": 6, "beam_threshold": PRUNING_BEAM, "log_add": True}
    decoder = ctc_decoder(None, labels, blank_token=labels[0], **settings)
    return Contender(
        lambda: ["".join(decoder.idxs_to_tokens(decoder(torch.from_numpy(x)[None])[0][0].tokens)) for x in posteriors]
    )


def main() -> None:
    args, directory = arguments(__doc__).parse_args(), cached("posteriors", compute_posteriors)
    contenders = {"ours": ours, "peer": run_pyctcdecode}
    if find_spec("flashlight"):  # torchaudio's decoder needs it, and it has no wheel for Python 3.13.
        contenders["torchaudio"] = run_torchaudio
    figures, texts = race({name: partial(make, directory) for name, make in contenders.items()}, args)
    transcripts = read_transcripts("dev-other")
    references = [transcripts[file.stem].split() for file in sorted(directory.glob("*.npy"))]
    errors = {
        name: sum(map(Levenshtein.distance, references, (text.replace("|", " ").split() for text in hypotheses)))
        for name, hypotheses in texts.items()
    }
    best_peer = min(seconds for name, seconds in figures["seconds"].items() if name != "ours")
    figures |= {"ratio": best_peer / figures["seconds"]["ours"], "errors": errors, "words": sum(map(len, references))}
    report(args, figures | {"agree": errors["ours"] <= 1.05 * errors["peer"]})


if __name__ == "__main__":
    main()
