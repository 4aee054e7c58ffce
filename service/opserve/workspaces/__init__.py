"""Workspaces as a front end sees them, and their files. The tensors themselves are in workers."""
