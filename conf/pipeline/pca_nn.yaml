source: pixels
steps: [pca]
classifier: nn
