"""Recognition: the LLM writes by unconstrained beam search, or rescores the CTC model's confusion network."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, starmap

import torch
from torch import Tensor

from espnet_ext.common.errors import UserError
from espnet_ext.decoder.backbone import EnsembleDecodingState
from espnet_ext.decoder.best_path import BestPath, Labels, LogProbs, compute_blank_margin, ctc_greedy_search
from espnet_ext.decoder.draft import DraftedSpeech
from espnet_ext.decoder.examples import Heard
from espnet_ext.decoder.options import SearchOptions, check_search
from espnet_ext.decoder.search import TokenHypothesis, beam_search
from espnet_ext.decoder.stored import StoredDecoder
from espnet_ext.views.view import View, is_tag, streams_in

SPARE_TOKENS = 10
_Results = Iterator[tuple[int, TokenHypothesis | None]]  # None for a suppressed utterance.
_Network = list[dict[tuple[int, ...], float]]


@dataclass(frozen=True)
class Hypothesis:
    words: list[str]
    confidences: list[float]
    suppressed: bool = False  # Its CTC blank margin is below `search.min_evidence`, so it was not searched.

    @property
    def text(self) -> str:
        return " ".join(self.words)


class Decoder(StoredDecoder):
    @torch.inference_mode()
    def recognise(
        self, views: Sequence[View], utterances: Sequence[Heard], options: SearchOptions
    ) -> Iterator[tuple[int, Hypothesis]]:
        """Yields (index, hypothesis) in any order. Several views are searched jointly, which needs `ctc_weight`."""
        check_search(self.options, options, "the decoder")
        if not utterances:
            return
        if options.ctc_weight:
            results = self._decode_with_ctc_rescoring(views, utterances, options)
        else:
            (view,) = views
            results = self._decode_with_beam_search(view, utterances, options)
        for index, best in results:
            if best is None:
                yield index, Hypothesis([], [], suppressed=True)
            else:
                yield index, Hypothesis(*self.codec.words(best.tokens, best.log_probabilities))

    def iter_ctc_outputs(
        self, views: Sequence[View], utterances: Sequence[Heard]
    ) -> Iterator[tuple[list[LogProbs], list[BestPath]]]:
        """For each utterance, the CTC log probabilities and the best path of every stream of `views`."""
        assert isinstance(self.speech, DraftedSpeech)
        offsets, names = self.vocabulary.offsets, streams_in(views)
        log_probs = self.speech.iter_log_probs(
            utterance.tokens[name].astype(int) + offsets[name] for utterance in utterances for name in names
        )
        for _ in utterances:
            streams = list(islice(log_probs, len(names)))
            yield streams, list(map(ctc_greedy_search, streams))

    def compute_blank_margins(self, views: Sequence[View], utterances: Sequence[Heard]) -> list[float]:
        return list(starmap(compute_blank_margin, self.iter_ctc_outputs(views, utterances)))

    def embed_prompts(self, view: View, utterances: Sequence[Heard]) -> list[Tensor]:
        embeddings, lengths = self.speech([self.vocabulary.render(view, utterance.tokens) for utterance in utterances])
        self._require_room(max(lengths))
        return list(embeddings.split(lengths))

    def _require_room(self, tokens: int) -> None:
        if tokens >= self.context:
            raise UserError(
                f"an utterance of {tokens} tokens is past the LLM's context of {self.context}: "
                "cut it with a 'segments' file"
            )

    def _decode_with_beam_search(self, view: View, utterances: Sequence[Heard], options: SearchOptions) -> _Results:
        prompts, rate = self.embed_prompts(view, utterances), options.max_tokens_per_second or self.tokens_per_second
        lengths = dict(enumerate(map(len, prompts)))
        limits = [
            min(math.ceil(rate * utterance.seconds) + SPARE_TOKENS, self.context - lengths[index])
            for index, utterance in enumerate(utterances)
        ]
        if isinstance(self.speech, DraftedSpeech):  # The LLM corrects a draft: it may not write much that isn't there.
            threshold = options.min_blank_margin
            margins = self.compute_blank_margins([view], utterances) if threshold else [0.0] * len(utterances)
            for index, prompt in enumerate(prompts):
                drafted = len(prompt) - 1 - sum(map(is_tag, view))
                limits[index] = min(limits[index], 2 * drafted + 1)
                if (is_suppressed := margins[index] < threshold) or not drafted:
                    del lengths[index]
                    yield index, None if is_suppressed else TokenHypothesis(0, [], [])
        for batch in self._iter_batches(lengths, options.beams):
            selected = [prompts[index] for index in batch], [limits[index] for index in batch]
            hypotheses = beam_search(self.backbone, *selected, self.output_ids, self.codec.end, options)
            yield from zip(batch, hypotheses, strict=True)

    def _build_networks(
        self, views: Sequence[View], utterances: Sequence[Heard], options: SearchOptions
    ) -> dict[int, _Network]:
        """By index, the confusion network of each unsuppressed utterance, in LLM tokens and with weighted scores."""
        from espnet_ext.decoder.confusion_network import build_confusion_network

        assert isinstance(self.speech, DraftedSpeech)
        spelling = self.speech.spelling
        label_networks = {
            index: build_confusion_network(streams, paths, spelling.is_boundary, options.rivals)
            for index, (streams, paths) in enumerate(self.iter_ctc_outputs(views, utterances))
            if compute_blank_margin(streams, paths) >= options.min_blank_margin
        }
        distinct: list[Labels] = list(dict.fromkeys(chain.from_iterable(chain.from_iterable(label_networks.values()))))
        spelled = {
            labels: (tuple(tokens), options.word_bonus * word_count)
            for labels, (tokens, word_count) in zip(distinct, spelling.spell(distinct), strict=True)
        }

        def convert_slot(slot: Mapping[Labels, float]) -> dict[tuple[int, ...], float]:
            alternatives: dict[tuple[int, ...], float] = {}
            for labels, score in slot.items():
                tokens, bonus = spelled[labels]
                alternatives.setdefault(tokens, options.ctc_weight * score + bonus)
            return alternatives

        return {index: list(map(convert_slot, network)) for index, network in label_networks.items()}

    def _decode_with_ctc_rescoring(
        self, views: Sequence[View], utterances: Sequence[Heard], options: SearchOptions
    ) -> _Results:
        from espnet_ext.decoder.network_search import rescore_confusion_networks  # Only this search imports Numba.

        networks, backbone = self._build_networks(views, utterances, options), self.backbone
        yield from ((index, None) for index in range(len(utterances)) if index not in networks)
        in_prompt = self.options.draft and self.options.draft.in_prompt
        prompts = [self.embed_prompts(view, utterances) for view in (views if in_prompt else [()])]
        # Batches go by the length of the text, whose every token stays in the cache once for each beam.
        lengths = {}
        for index, network in networks.items():
            text_length = sum(max(map(len, slot)) for slot in network)
            prompt_lengths = [len(of_view[index]) for of_view in prompts]
            self._require_room(max(prompt_lengths) + text_length)
            lengths[index] = sum(prompt_lengths) + text_length * options.beams // 4
        for batch in self._iter_batches(lengths, options.beams):
            selected = [[of_view[index] for index in batch] for of_view in prompts]
            members = [backbone.prefill(torch.cat(rows), list(map(len, rows)), options.beams) for rows in selected]
            hypotheses = rescore_confusion_networks(
                EnsembleDecodingState(members) if len(members) > 1 else members[0],
                [networks[index] for index in batch],
                self.output_ids,
                self.codec.end,
                options.beams,
                1 - options.ctc_weight,
                backbone.compute,
            )
            yield from zip(batch, hypotheses, strict=True)

    def _iter_batches(self, lengths: Mapping[int, int], beams: int) -> Iterator[list[int]]:
        order = sorted(lengths, key=lambda index: -lengths[index])
        while order:
            # The second bound keeps the logits of many short utterances small.
            size = max(1, self.backbone.batch_tokens // max(lengths[order[0]], 16 * beams))
            yield order[:size]
            del order[:size]
