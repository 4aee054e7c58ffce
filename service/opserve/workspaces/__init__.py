"""Workspaces as a front end sees them. The tensors themselves are in workers."""
