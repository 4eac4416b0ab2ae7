"""What touches the process itself, or torch's private names. Nothing here knows of ranks."""
