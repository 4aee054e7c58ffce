"""Seeded cases that cross every special path of the kernels with every view, size and dtype.

Run them with `python -m tests.backends.paths`. `test_paths.py` does, in a process of its own, since
a read outside a tensor kills it.
"""
