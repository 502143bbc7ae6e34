"""Frozen speech encoders. Layer 0 is the transformer's input and layer N is block N's output."""
