"""Computes face embeddings from images with a trained model, and exports the model to ONNX."""
