"""Turns triples into sentences."""
