"""Graphs of ops: check, differentiate, fuse and execute. A single op is a graph of one node."""
