"""Beam search with 5 beams at Qwen2.5-0.5B's shape, against batched bf16 `generate` and CTranslate2.

Every round has new lengths. Random weights never end a sentence, so each utterance is decoded to its transcript's
length. The peers take length-sorted batches.
"""

import importlib.util
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Contender, arguments, matmul_share, race, report
from inputs import END, QWEN_BODY, QWEN_HEAD, cached, make_qwen
from qwen import VIEW, VOCABULARY, draw_examples, load_with_peft, peer_dtype, seeded, speech_rows
from torch.nn.utils.rnn import pad_sequence

from espnet_ext.decoder.examples import Example

BEAMS, PENALTY, CHECKED, FIRST_SPEECH_ROW = 5, 1.2, 2, 151_936
Rounds = list[list[Example]]  # The first one warms up.


def ours(folder: Path, device: str, rounds: Rounds, batch_size: int) -> Contender:
    from espnet_ext.common.checkpoint import LLM_FILES, find_checkpoint
    from espnet_ext.common.compute import Compute
    from espnet_ext.decoder.examples import Heard
    from espnet_ext.decoder.options import DecoderOptions, SearchOptions
    from espnet_ext.decoder.recognition import SPARE_TOKENS, Decoder
    from espnet_ext.decoder.stored import save_decoder

    def load(precision: str) -> Decoder:
        facts = {"llm": find_checkpoint(str(folder), LLM_FILES).record(), "options": DecoderOptions().plain()}
        facts |= {"blocks": VOCABULARY.blocks, "upper_case": False, "tokens_per_second": 1, "usual_seconds": 10}
        adapter = {}
        for layer in range(24):
            for module, outputs in {"q": 896, "k": 128, "v": 128, "o": 896}.items():
                for half, shape in {"A": (16, 896), "B": (outputs, 16)}.items():
                    name = f"base_model.model.model.layers.{layer}.self_attn.{module}_proj.lora_{half}.weight"
                    adapter[name] = seeded(name, *shape)
        with tempfile.TemporaryDirectory() as scratch:
            speech = {"rows": speech_rows(), "output_ids": torch.arange(END + 1), "symbols": torch.arange(1)}
            save_decoder(Path(scratch), facts, adapter, speech)
            return Decoder(Path(scratch), Compute.choose(device, precision))

    def search(decoder: Decoder, some: list[Example]) -> list[str]:
        first = VOCABULARY.offsets["speech"]
        asked = [Heard({"speech": e.prompt.ids[1:-1] - first}, len(e.text) - SPARE_TOKENS) for e in some]
        found = dict(decoder.recognise([VIEW], asked, SearchOptions(beams=BEAMS, repetition_penalty=PENALTY)))
        return [found[index].text for index in range(len(some))]

    decoder, remaining = load("auto"), iter(rounds)
    return Contender(
        lambda: search(decoder, next(remaining)), evidence=lambda: search(load("fp32"), rounds[1][:CHECKED])
    )


def sort_batches(examples: list[Example], size: int) -> list[list[Example]]:
    ordered = sorted(examples, key=lambda example: -example.length)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def peer(folder: Path, device: str, rounds: Rounds, batch_size: int) -> Contender:
    from tokenizers import Tokenizer

    table, remaining = speech_rows().to(device), iter(rounds)

    @torch.inference_mode()
    def search(model: Any, batch: list[Example]) -> list[list[int]]:
        ids = pad_sequence([torch.from_numpy(e.prompt.ids) for e in batch], True, -1, padding_side="left").to(device)
        settings = {"num_beams": BEAMS, "repetition_penalty": PENALTY, "pad_token_id": END}
        inputs = {"inputs_embeds": table[ids].to(model.dtype), "attention_mask": (ids >= 0).long()}
        return model.generate(**inputs, **settings, max_new_tokens=max(len(e.text) for e in batch)).tolist()

    def evidence() -> list[str]:
        """The plain reference: fp32, one utterance at a time, with the softmax over text tokens."""
        plain, tokenizer = (
            load_with_peft(folder, torch.float32, device)[0].eval(),
            Tokenizer.from_file(str(folder / "tokenizer.json")),
        )
        barred = torch.arange(END + 1, plain.config.vocab_size, device=device)
        plain.get_output_embeddings().register_forward_hook(lambda _, __, x: x.index_fill(-1, barred, -torch.inf))
        return [" ".join(tokenizer.decode(search(plain, [example])[0]).split()) for example in rounds[1][:CHECKED]]

    model = load_with_peft(folder, peer_dtype(device), device)[0].merge_and_unload().eval()
    return Contender(
        lambda: [search(model, batch) for batch in sort_batches(next(remaining), batch_size)], evidence=evidence
    )


def convert(folder: Path, target: Path) -> None:
    from ctranslate2.converters import TransformersConverter
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    model = load_with_peft(folder, torch.float32, "cpu")[0].merge_and_unload()
    model.resize_token_embeddings(FIRST_SPEECH_ROW + VOCABULARY.size, mean_resizing=False)
    model.get_input_embeddings().weight.data[FIRST_SPEECH_ROW:] = speech_rows()
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(model.config.vocab_size)}, "t0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="t0", bos_token="t1", eos_token=f"t{END}")
    converter = TransformersConverter(str(folder))
    converter.load_model, converter.load_tokenizer = lambda *_, **__: model, lambda *_, **__: tokenizer
    converter.convert(str(target), force=True)


def ctranslate(folder: Path, device: str, rounds: Rounds, batch_size: int) -> Contender:
    """At its fastest: int8 on a CPU, where it has no bf16."""
    import ctranslate2

    precision = "int8" if device == "cpu" else "bfloat16"
    model = ctranslate2.Generator(str(folder), device, compute_type=precision, intra_threads=torch.get_num_threads())
    settings = {"beam_size": BEAMS, "repetition_penalty": PENALTY, "include_prompt_in_result": False}
    remaining = iter(rounds)

    def run() -> None:
        for batch in sort_batches(next(remaining), batch_size):
            prompts = [[f"t{token + FIRST_SPEECH_ROW}" for token in example.prompt.ids] for example in batch]
            model.generate_batch(prompts, **settings, max_length=max(len(example.text) for example in batch))

    return Contender(run)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--utterances", type=int, help="in a round: 16 on a CPU, 1024 on a GPU")
    parser.add_argument("--peer-batch", type=int, help="utterances in a peer's batch: 4 on a CPU, 128 on a GPU")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    count, batch_size = args.utterances or (1024 if on_gpu else 16), args.peer_batch or (128 if on_gpu else 4)
    counts = [batch_size if on_gpu else 1, *[count] * args.rounds]
    rounds = [draw_examples("test-clean", size, seed) for seed, size in enumerate(counts)]
    folder = cached("qwen", make_qwen)
    makers = {make.__name__: partial(make, folder, args.device, rounds, batch_size) for make in (ours, peer)}
    if importlib.util.find_spec("ctranslate2") and "ctranslate2" in (args.only or ["ctranslate2"]):
        converted = cached("qwen-ctranslate2", partial(convert, folder))
        makers["ctranslate2"] = partial(ctranslate, converted, args.device, rounds, batch_size)
    figures, results = race(makers, args, once=("ctranslate2",))
    examples, totals = sum(rounds[1:], []), {name: sum(runs) for name, runs in figures["runs"].items()}
    prompts, written = sum(len(e.prompt.ids) for e in examples), sum(len(e.text) for e in examples)
    flops = 2 * (prompts * QWEN_BODY + BEAMS * (written - len(examples)) * (QWEN_BODY + QWEN_HEAD))
    figures |= {"ratio": totals["peer"] / totals["ours"], "utterances": count}
    figures |= {"tokens_in": prompts / len(examples), "tokens_out": written / len(examples)}
    figures |= matmul_share(flops, totals["ours"], args.device)
    report(args, figures | {"agree": results["ours"] == results["peer"]})


if __name__ == "__main__":
    main()
