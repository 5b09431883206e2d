"""Backbones, the networks that map a face image to an embedding, and readers of their weights."""
