# One multi-view system from train-clean-5 and small public models, sized for two cores.
note: >-
  wav2vec2-base-960h was trained on all of LibriSpeech's transcripts, unlike the paper's encoders, and the decoder is
  SmolLM2-135M choosing among a CTC branch's spellings.

encoders: # At another speed the encoder makes other mistakes. Its layers share theirs.
  layer12: &top {checkpoint: facebook/wav2vec2-base-960h, layer: 12}
  slow: {<<: *top, speed: 0.9}
  fast: {<<: *top, speed: 1.1}
kmeans: {clusters: 2000, sample_frames: 250000, frames_per_utterance: 600, standardize: true}
bpe: {pieces: 2000} # No merges: letters need every unit as a position of its own.

augment: {non_speech: 800}

decoder:
  llm: HuggingFaceTB/SmolLM2-135M
  text_vocabulary: alphabet
  embedding_init: centroids
  draft: {spelling: letters, in_prompt: false, epochs: 3, batch_size: 8, noise: 0.3, dropout: 0}
train: {epochs: 1, lr: 5e-4, embedding_lr: 1e-2, warmup: 0.1}
search: {ctc_weight: 0.54, beams: 6, min_evidence: 3}

systems:
  multiview: {method: multi_view, of: [layer12, slow, fast]}
