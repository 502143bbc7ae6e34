# Small public models that run on a CPU. wav2vec2-base-960h and SmolLM2 know English; Whisper is multilingual.
note: These encoders were pretrained with transcripts, and a CTC branch leads the search.

encoders:
  wav2vec2_10: {checkpoint: facebook/wav2vec2-base-960h, layer: 10}
  wav2vec2_11: {checkpoint: facebook/wav2vec2-base-960h, layer: 11}
  wav2vec2_12: {checkpoint: facebook/wav2vec2-base-960h, layer: 12}
  wav2vec2_slow: {checkpoint: facebook/wav2vec2-base-960h, layer: 12, speed: 0.9}
  wav2vec2_fast: {checkpoint: facebook/wav2vec2-base-960h, layer: 12, speed: 1.1}
  whisper_base: {checkpoint: openai/whisper-base, layer: 6, pad_to_window: false}
kmeans: {standardize: true}

decoder:
  llm: HuggingFaceTB/SmolLM2-135M
  embedding_init: centroids
  draft: true
train: {lr: 1e-3, embedding_lr: 1e-2, warmup: 0.1, token_dropout: 0.05}
search: {repetition_penalty: 1.0, length_penalty: 0}

systems:
  multiview: {method: multi_view, of: [wav2vec2_10, wav2vec2_11, whisper_base]}
