"""From units to what the decoder reads: streams, views, the vocabulary layout and samplers."""
