"""The intermediate representation: tensors, the steps that compute them, and their formulas."""
