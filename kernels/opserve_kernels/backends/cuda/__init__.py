"""The GPU back end. Only gpu.py needs a GPU; the rest also runs against a simulated one."""
