# StableToken with its paper's settings, as a fourth view and alone. We have not run it at this size.
include: paper.yaml

tokenizers:
  stable:
    tokenizer: stabletoken
    tokenizer_conf:
      whisper: openai/whisper-large-v3
      layer: 16
      bits: 13
      voters: 5
      consensus_weight: 0.25
      commitment_weight: 0.25
      entropy_weight: 1.0
      train: {lr: 1.5e-5, grad_clip: 1.0}
      # noise: {folder: /path/to/clips, unseen: [rain]} adds real noise.
    bpe: {pieces: 12000}

systems:
  stable: {method: single, of: [stable]}
  four_views: {method: multi_view, of: [hubert, wavlm, mms, stable]}
