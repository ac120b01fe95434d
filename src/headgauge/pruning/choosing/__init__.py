"""Decides which units go: statistics give costs, costs give orders, and a budget cuts those."""
