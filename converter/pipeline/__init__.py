"""Runs a Plan. Files, threads and progress are handled here, so that no writer has to."""
