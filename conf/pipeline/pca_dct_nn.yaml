source: pixels
steps: [pca, dct]
classifier: nn
