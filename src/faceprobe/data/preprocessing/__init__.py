"""Face detection, alignment, cropping and illumination normalization."""
