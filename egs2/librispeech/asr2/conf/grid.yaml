# All 28 systems of the paper's tables: paper.yaml's multiview, and these 27.
include: paper.yaml

systems:
  hubert: {method: single, of: [hubert]}
  wavlm: {method: single, of: [wavlm]}
  mms: {method: single, of: [mms]}

  early_hw: {method: early_fusion, of: [hubert, wavlm]}
  early_hm: {method: early_fusion, of: [hubert, mms]}
  early_wm: {method: early_fusion, of: [wavlm, mms]}
  early_hwm: {method: early_fusion, of: [hubert, wavlm, mms]}

  tag_hw: {method: tag_fusion, of: [hubert, wavlm]}
  tag_hm: {method: tag_fusion, of: [hubert, mms]}
  tag_wm: {method: tag_fusion, of: [wavlm, mms]}
  tag_hwm: {method: tag_fusion, of: [hubert, wavlm, mms]}

  pipe_hw: {method: pipe_fusion, of: [hubert, wavlm]}
  pipe_hm: {method: pipe_fusion, of: [hubert, mms]}
  pipe_wm: {method: pipe_fusion, of: [wavlm, mms]}
  pipe_hwm: {method: pipe_fusion, of: [hubert, wavlm, mms]}

  string_hw: {method: string_fusion, of: [hubert, wavlm]}
  string_hm: {method: string_fusion, of: [hubert, mms]}
  string_wm: {method: string_fusion, of: [wavlm, mms]}
  string_hwm: {method: string_fusion, of: [hubert, wavlm, mms]}

  same: {method: same, of: [hubert, wavlm, mms]}
  split: {method: split, of: [hubert, wavlm, mms]}
  hubert_3x: {method: repeat, of: [hubert]}
  wavlm_3x: {method: repeat, of: [wavlm]}
  mms_3x: {method: repeat, of: [mms]}

  pair_hw: {method: multi_view, of: [hubert, wavlm]}
  pair_hm: {method: multi_view, of: [hubert, mms]}
  pair_wm: {method: multi_view, of: [wavlm, mms]}

combinations:
  singles: [hubert, wavlm, mms]
