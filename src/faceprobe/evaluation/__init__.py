"""Evaluation protocols that score face embeddings: retrieval, classification and verification."""
