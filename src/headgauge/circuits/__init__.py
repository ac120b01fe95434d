"""Explains what one head does, and traces how heads work together on a task."""
