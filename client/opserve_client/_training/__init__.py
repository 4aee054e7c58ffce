"""Fine-tuning, made of graphs that run in a workspace."""
