source: pixels
steps: [pca, dct]
classifier: rbf
