# StableToken from whisper-base and train-clean-5 on two cores, with the paper's ablations. Choose with --systems.
include: cpu.yaml
note: These tokenizers come from whisper-base, and the decoder is SmolLM2-135M choosing among a CTC branch's spellings.

tokenizers:
  full: &tokenizer
    tokenizer: stabletoken
    bpe: {pieces: 8192}
    tokenizer_conf: &full
      whisper: openai/whisper-base
      layer: 3
      consensus_weight: 30
      commitment_weight: 1
      entropy_weight: 0.5
      entropy_temperature: 0.5
      warm_start: {utterances: 1000, steps: 2000}
      train: {utterances: 240, batch_size: 4, lr: 1e-4, new_lr: 2e-4, frozen_layers: 2, frozen_decoder: true}
  no_consensus: {<<: *tokenizer, tokenizer_conf: {<<: *full, consensus_weight: 0}}
  no_noise: {<<: *tokenizer, tokenizer_conf: {<<: *full, consensus_weight: 0, noisy_voters: 0}}
  single: {<<: *tokenizer, tokenizer_conf: {<<: *full, voters: 1}}
  voters3: {<<: *tokenizer, tokenizer_conf: {<<: *full, voters: 3}}
  voters7: {<<: *tokenizer, tokenizer_conf: {<<: *full, voters: 7}}

augment: {non_speech: 0}
decoder:
  draft: {outputs: 2, epochs: 10, width: 256, layers: 4, lr: 3e-3, dropout: 0.1} # Speech has more letters a second than these have tokens.
search: {min_evidence: 0}

systems:
  multiview: null
  full: {method: single, of: [full]}
  no_consensus: {method: single, of: [no_consensus]}
  no_noise: {method: single, of: [no_noise]}
  single: {method: single, of: [single]}
  voters3: {method: single, of: [voters3]}
  voters7: {method: single, of: [voters7]}
