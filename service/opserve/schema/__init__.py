"""Validate what callers send, apart from tensors: each request's fields, and a graph's nodes."""
