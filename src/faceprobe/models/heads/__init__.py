"""Heads, which map embeddings to class logits and define the training loss."""
