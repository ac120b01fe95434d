"""Makes a smaller model: chooses units to remove, repairs the rest, and saves the result.

Start reading at `plan.py`.
"""
