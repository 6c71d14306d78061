"""Relational facts: LAMA, prompt ensembles and BEAR."""
