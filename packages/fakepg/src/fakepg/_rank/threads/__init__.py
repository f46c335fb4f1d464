"""What a rank knows of its own threads."""
