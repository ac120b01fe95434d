"""Measures of weights. All of them work on thin factors, in float64."""
