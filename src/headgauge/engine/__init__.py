"""Runs interventions on batches, and returns sums and counts for each example."""
