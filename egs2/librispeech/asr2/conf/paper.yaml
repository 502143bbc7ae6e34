# The multi-view system of "Beyond Encoder Fusion". README.md lists the choices that the paper leaves open.
encoders:
  hubert: {upstream: hubert_large_ll60k, layer: 24}
  wavlm: {upstream: wavlm_large, layer: 24}
  mms: {upstream: hf_wav2vec2_custom, checkpoint: facebook/mms-300m, layer: 15}
kmeans: {clusters: 2000}
bpe: {pieces: 6000}

decoder: {llm: Qwen/Qwen2.5-0.5B, lora_rank: 16, lora_alpha: 32}
train: {epochs: 5, batch_size: 16, lr: 2e-4, weight_decay: 0.01} # AdamW, with a cosine schedule
search: {beams: 5, repetition_penalty: 1.2}
rover: {methods: [avgconf]}

systems:
  multiview: {method: multi_view, of: [hubert, wavlm, mms]}
