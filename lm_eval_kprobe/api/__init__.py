"""The public functions: what the commands do, from Python."""
