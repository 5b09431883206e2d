"""File utilities: atomic writes, hashing, a disk cache, downloads and YAML config lookup."""
