"""What `kprobe tune` trains."""
