"""Makes prompts from a corpus or a translator."""
