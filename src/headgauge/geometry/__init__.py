"""Measures the weights of heads. Every measure works on thin factors, mostly in float64."""
