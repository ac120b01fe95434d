"""Provides the data on which units are chosen, repairs are judged and figures are measured."""
