"""Face data sets: reading image files, cropping, deduplication, splitting and batching."""
