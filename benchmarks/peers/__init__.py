"""What one would write without weightport. Nothing here imports it."""
