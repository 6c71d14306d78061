"""Texts in, log-probabilities out."""
