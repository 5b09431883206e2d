source: pixels
steps: [pca]
classifier: rbf
