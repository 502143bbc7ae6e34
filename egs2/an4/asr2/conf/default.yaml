# One multi-view system from small public models, sized for 40 minutes of speech and two cores.
note: >-
  These encoders were pretrained with transcripts, unlike the paper's, and the decoder is SmolLM2-135M
  reading a CTC draft.

encoders:
  wav2vec2: {checkpoint: facebook/wav2vec2-base-960h, layer: 7}
  whisper_base: {checkpoint: openai/whisper-base, layer: 6, pad_to_window: false}
  whisper_small: {checkpoint: openai/whisper-small, layer: 10, pad_to_window: false}
kmeans: {clusters: 400, sample_frames: 50000, standardize: true}
bpe: {pieces: 800}
augment: {non_speech: 200}

decoder:
  llm: HuggingFaceTB/SmolLM2-135M
  text_vocabulary: seen
  embedding_init: centroids
  draft: {epochs: 20}
train: {epochs: 2, batch_size: 32, lr: 1e-3, embedding_lr: 1e-2, warmup: 0.1, token_dropout: 0.1}
# Letters and digits really repeat in AN4, and dividing scores by length rewards loops.
search: {repetition_penalty: 1.0, length_penalty: 0}

systems:
  multiview: {method: multi_view, of: [wav2vec2, whisper_base, whisper_small]}
