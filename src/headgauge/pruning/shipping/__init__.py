"""Turns a draft into a smaller model, saves that, and reads it back."""
