"""Turns a draft into a smaller model, checks that the two agree, and saves it."""
