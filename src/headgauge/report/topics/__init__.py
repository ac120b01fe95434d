"""Writes the sentences of the findings, with a module for each topic.

A sentence must be true for every result that can reach it, and it explains each term of ours that
it is the first to use. The first sentence of a topic is also shown alone.
"""
