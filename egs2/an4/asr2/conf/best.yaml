# default.yaml with the CTC branch leading the search, which also searches the three views jointly.
include: default.yaml
search: {ctc_weight: 0.75}
