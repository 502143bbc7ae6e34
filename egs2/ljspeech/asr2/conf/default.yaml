# One multi-view system led by the CTC model, from three published unit sets, sized for two cores.
note: >-
  The units are published self-supervised ones (Polyak et al., 2021; CC BY-NC 4.0), and the decoder is SmolLM2-135M
  choosing among a CTC model's spellings.

tokenizers: # No merges: characters need every unit as a position of its own.
  hubert: {tokenizer: precomputed, tokenizer_conf: {n_units: 100}, bpe: {pieces: 100}}
  cpc: {tokenizer: precomputed, tokenizer_conf: {n_units: 100}, bpe: {pieces: 100}}
  vqvae: {tokenizer: precomputed, tokenizer_conf: {n_units: 256}, bpe: {pieces: 256}}

decoder:
  llm: HuggingFaceTB/SmolLM2-135M
  text_vocabulary: alphabet
  draft: {spelling: letters, in_prompt: false, epochs: 3, batch_size: 8, noise: 0.3, dropout: 0}
train: {epochs: 1, lr: 5e-4, embedding_lr: 1e-2, warmup: 0.1}
search: {ctc_weight: 0.54, beams: 6}

systems:
  multiview: {method: multi_view, of: [hubert, cpc, vqvae]}
