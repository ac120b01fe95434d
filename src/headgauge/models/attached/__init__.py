"""Presents a model whose heads are known: how to call it, and to read, write and tap its parts."""
