"""A user's own corpus, from whatever form it has to Kaldi data directories."""
