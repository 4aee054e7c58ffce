"""Judge another implementation of an op: its true values, and how far from them it may be."""
