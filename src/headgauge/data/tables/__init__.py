"""In this second step, columns get their roles, and raw records become typed rows."""
