# The paper's models with what helped in cpu.yaml. Unmeasured: we have not run it at 960 hours, or with these models.
include: paper.yaml
note: The paper's models, with a CTC branch that leads the search. These settings were not tuned at this size.

encoders:
  wavlm: {layer: 21} # As in ESPnet's own asr2 recipe.
kmeans: {standardize: true}
bpe: {pieces: 2000} # No merges: letters need every unit as a position of its own.
augment: {non_speech: 5000}

decoder:
  text_vocabulary: alphabet
  embedding_init: centroids
  draft: {spelling: letters, in_prompt: false, epochs: 4, width: 512, layers: 12, lr: 2e-3, noise: 0.3}
train: {epochs: 1}
search: {ctc_weight: 0.54, beams: 6, min_evidence: 3}
