"""Sources, readers and record types."""
