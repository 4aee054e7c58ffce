"""Run an `Attend` step natively, a tile of scores at a time. See `ir/attending.py`.

A tile is some queries of a few heads that share their keys, by at most one block of those keys.
"""
