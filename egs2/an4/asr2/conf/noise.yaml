# What StableToken and noisy copies do for a recogniser in noise: see docs/robustness.md.
include: best.yaml

tokenizers: # From librispeech's conf/stabletoken_cpu.yaml.
  stable:
    tokenizer: stabletoken
    tokenizer_conf: {released: ../../librispeech/asr2/dump/tokenizers/full/model}
    bpe: {pieces: 8192}
  one_voter:
    tokenizer: stabletoken
    tokenizer_conf: {released: ../../librispeech/asr2/dump/tokenizers/single/model}
    bpe: {pieces: 8192}

noise:
  folder: downloads/esc10 # Your own clips, in a subfolder for each kind.
  unseen: [baby_cry, clock_tick, fire_crackling, person_sneeze, rooster]
  kinds: [real]
  real: [-2, 15]
decoder:
  draft: {in_prompt: false, epochs: 30}
train: {epochs: 1}
# The systems differ only in their tokenizers and noisy copies, and suppress nothing.
augment: {non_speech: 0}
search: {min_evidence: 0}

systems:
  multiview: null
  kmeans: {method: single, of: [whisper_base]}
  kmeans_noisy: {method: single, of: [whisper_base], augment: &noisy {noisy_copies: 3}}
  stable: {method: single, of: [stable]}
  stable_noisy: {method: single, of: [stable], augment: *noisy}
  one_voter: {method: single, of: [one_voter]}
