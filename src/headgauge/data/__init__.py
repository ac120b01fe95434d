"""Turns files and Python objects into a `Dataset`, which hands out batches.

A table takes three steps, each in a folder of its own:

1. `sources` yields raw records from a file, a folder or an object.
2. `tables` matches columns to roles, and reads each record into a typed row.
3. `examples` tokenises or processes each row into an example.

All that depends on the model's task is decided by one of the `readers`, which picks what steps 2
and 3 do. Running text (`text`) and arrays have no columns, and go straight to examples. `read` is
the way in.
"""
