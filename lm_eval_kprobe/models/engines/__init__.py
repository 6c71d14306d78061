"""Models that another program runs."""
