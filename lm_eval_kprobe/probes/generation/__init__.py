"""Probes that let a model answer in words, and so need no log-probabilities."""
