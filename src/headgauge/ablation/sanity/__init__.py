"""Checks that the intact model does its task on the data, before any head is ablated."""
