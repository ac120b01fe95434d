"""The ways in which a model is changed for a while: edits, other weights and patched edges."""
