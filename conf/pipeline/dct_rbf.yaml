source: pixels
steps: [block_dct]
classifier: rbf
