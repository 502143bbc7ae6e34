# One multi-view system, small enough for a few minutes on two cores.
note: >-
  The speech is synthetic, so these error rates say nothing about real speech. The encoders were pretrained
  with transcripts, and the decoder is SmolLM2-135M reading a CTC draft.

encoders:
  wav2vec2: {checkpoint: facebook/wav2vec2-base-960h, layer: 7}
  whisper_base: {checkpoint: openai/whisper-base, layer: 6, pad_to_window: false}
  whisper_tiny: {checkpoint: openai/whisper-tiny, layer: 4, pad_to_window: false}
kmeans: {clusters: 200, sample_frames: 12000, standardize: true}
bpe: {pieces: 400}
augment: {non_speech: 150}

decoder:
  llm: HuggingFaceTB/SmolLM2-135M
  text_vocabulary: seen
  embedding_init: centroids
  draft: {epochs: 10}
train: {epochs: 2, batch_size: 32, lr: 1e-3, embedding_lr: 1e-2, warmup: 0.1, token_dropout: 0.1}
search: {repetition_penalty: 1.0, length_penalty: 0}

systems:
  multiview: {method: multi_view, of: [wav2vec2, whisper_base, whisper_tiny]}
