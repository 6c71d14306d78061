"""The stored format, and what reads it. Nothing here imports torch."""
