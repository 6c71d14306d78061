"""Makes the sentences that probes score."""
