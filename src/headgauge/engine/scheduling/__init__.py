"""Shares work among processes, and remembers what is finished in a journal."""
