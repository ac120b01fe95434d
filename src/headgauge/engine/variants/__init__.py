"""Changes a model for a while, by edits, other weights and patched edges."""
