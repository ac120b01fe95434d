"""Refits the weights that stay, so that they make up for the units that went."""
