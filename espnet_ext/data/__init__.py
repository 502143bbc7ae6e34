"""Kaldi data directories, audio and text."""
