# The paper's 28 systems at toy size: default.yaml's multiview, and these 27.
include: default.yaml

train: {epochs: 1}

systems:
  wav2vec2: {method: single, of: [wav2vec2]}
  whisper_base: {method: single, of: [whisper_base]}
  whisper_tiny: {method: single, of: [whisper_tiny]}

  early_wb: {method: early_fusion, of: [wav2vec2, whisper_base]}
  early_wt: {method: early_fusion, of: [wav2vec2, whisper_tiny]}
  early_bt: {method: early_fusion, of: [whisper_base, whisper_tiny]}
  early_wbt: {method: early_fusion, of: [wav2vec2, whisper_base, whisper_tiny]}

  tag_wb: {method: tag_fusion, of: [wav2vec2, whisper_base]}
  tag_wt: {method: tag_fusion, of: [wav2vec2, whisper_tiny]}
  tag_bt: {method: tag_fusion, of: [whisper_base, whisper_tiny]}
  tag_wbt: {method: tag_fusion, of: [wav2vec2, whisper_base, whisper_tiny]}

  pipe_wb: {method: pipe_fusion, of: [wav2vec2, whisper_base]}
  pipe_wt: {method: pipe_fusion, of: [wav2vec2, whisper_tiny]}
  pipe_bt: {method: pipe_fusion, of: [whisper_base, whisper_tiny]}
  pipe_wbt: {method: pipe_fusion, of: [wav2vec2, whisper_base, whisper_tiny]}

  string_wb: {method: string_fusion, of: [wav2vec2, whisper_base]}
  string_wt: {method: string_fusion, of: [wav2vec2, whisper_tiny]}
  string_bt: {method: string_fusion, of: [whisper_base, whisper_tiny]}
  string_wbt: {method: string_fusion, of: [wav2vec2, whisper_base, whisper_tiny]}

  same: {method: same, of: [wav2vec2, whisper_base, whisper_tiny]}
  split: {method: split, of: [wav2vec2, whisper_base, whisper_tiny]}
  wav2vec2_3x: {method: repeat, of: [wav2vec2]}
  whisper_base_3x: {method: repeat, of: [whisper_base]}
  whisper_tiny_3x: {method: repeat, of: [whisper_tiny]}

  pair_wb: {method: multi_view, of: [wav2vec2, whisper_base]}
  pair_wt: {method: multi_view, of: [wav2vec2, whisper_tiny]}
  pair_bt: {method: multi_view, of: [whisper_base, whisper_tiny]}

combinations:
  singles: [wav2vec2, whisper_base, whisper_tiny]
