"""How tokens and words hold up under noise."""
