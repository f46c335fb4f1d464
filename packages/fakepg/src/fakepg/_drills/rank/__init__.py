"""What a rank does in a drill, and what it notes."""
