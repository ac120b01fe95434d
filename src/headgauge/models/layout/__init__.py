"""Finds where a model keeps its heads and MLPs, and proves it on the model's own code.

`attach` is the entry point. It takes a layout from the user, from the table in `families`, or from
`discover`. Then `finder` has it turned into sites by `locate`, and each site proved by `prove`.
"""
