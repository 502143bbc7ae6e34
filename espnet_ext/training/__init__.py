"""Training through ESPnet, for the decoder and for tokenizers that learn."""
