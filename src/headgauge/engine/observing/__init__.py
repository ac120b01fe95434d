"""Gathers what heads put out and attend to over a data set."""
