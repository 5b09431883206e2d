source: pixels
steps: []
classifier: rbf
