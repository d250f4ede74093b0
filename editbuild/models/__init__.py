"""Model families, checkpoints, and running transformers' own layers."""
