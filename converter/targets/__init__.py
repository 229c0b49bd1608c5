"""The user's own model: templates, live models, and verification."""
