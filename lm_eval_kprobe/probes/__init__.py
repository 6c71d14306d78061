"""One module per method: a model and records in, one outcome per item out."""
