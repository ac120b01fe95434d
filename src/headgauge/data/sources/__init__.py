"""In this first step, files, folders and Python objects become raw records, cell for cell."""
