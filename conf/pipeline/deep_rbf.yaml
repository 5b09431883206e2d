source: backbone
steps: []
classifier: rbf
