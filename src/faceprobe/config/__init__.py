"""Turns YAML files and command-line overrides into validated settings, using Hydra and pydantic."""
