"""Turns names, folders and files into attached models, and models back into folders."""
