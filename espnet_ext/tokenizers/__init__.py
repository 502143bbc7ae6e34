"""Audio to unit ids: frozen encoders, K-means, and the registry for other tokenizers."""
