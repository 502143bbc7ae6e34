# The paper's comparisons, one of each kind, beside default.yaml's multiview.
include: default.yaml

systems:
  wav2vec2: {method: single, of: [wav2vec2]}
  whisper_base: {method: single, of: [whisper_base]}
  whisper_small: {method: single, of: [whisper_small]}

  early_fusion: {method: early_fusion, of: [wav2vec2, whisper_base]}
  tag_fusion: {method: tag_fusion, of: [wav2vec2, whisper_base]}
  pipe_fusion: {method: pipe_fusion, of: [wav2vec2, whisper_base]}
  string_fusion: {method: string_fusion, of: [wav2vec2, whisper_base]}

  same: {method: same, of: [wav2vec2, whisper_base, whisper_small]}
  split: {method: split, of: [wav2vec2, whisper_base, whisper_small]}
  wav2vec2_3x: {method: repeat, of: [wav2vec2]}

combinations:
  singles: [wav2vec2, whisper_base, whisper_small]
