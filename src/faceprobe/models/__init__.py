"""Activation functions, backbone networks and training heads, and readers of their saved files."""
