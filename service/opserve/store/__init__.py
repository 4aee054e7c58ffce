"""Stored ops as a front end sees them: their names and versions, and who may see or change them."""
