"""Runs a probe as a task: options, signature, fitting, batches and the cache."""
