"""Check another implementation of an op against the true values and the error bounds."""
