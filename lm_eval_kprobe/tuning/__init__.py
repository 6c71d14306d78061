"""Fine-tunes a causal model to tell true triples from false ones."""
