"""Files and Python objects to batches."""
