"""One module per method: a scorer and records in, one outcome per item out."""
