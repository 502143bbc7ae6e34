# Sized for about an hour of speech with an open vocabulary. 'espnet-ext new-recipe' fits these to a corpus.
include: models.yaml
kmeans: {clusters: 1000, sample_frames: 150000}
bpe: {pieces: 1000}
augment: {non_speech: 300}
decoder:
  text_vocabulary: alphabet
  draft: {spelling: letters, in_prompt: false, epochs: 5, batch_size: 8, noise: 0.3, dropout: 0}
train: {epochs: 1, batch_size: 16, lr: 5e-4, token_dropout: 0}
search: {ctc_weight: 0.54, beams: 6}
systems:
  multiview: {of: [wav2vec2_12, wav2vec2_slow, wav2vec2_fast]}
