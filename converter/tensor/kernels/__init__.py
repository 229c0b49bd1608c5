"""The array code. It is imported on first use, so that a plain copy never loads numpy."""
