"""Defines the public functions. Each checks its options, starts a job and returns the results."""
