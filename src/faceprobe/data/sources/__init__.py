"""Readers for the supported data set formats, and a generator of synthetic faces.

The formats are directory trees, CSV manifests, verification pair lists, InsightFace's `.rec` and
`.bin` files, and PyTorch `Dataset` objects.
"""
