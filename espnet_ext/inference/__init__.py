"""Packed models in use: from audio to text or units."""
