"""Start ranks on this host and supervise them. Nothing here imports torch."""
