"""Looks at tensors and graphs without changing them: descriptions, statistics and comparisons."""
