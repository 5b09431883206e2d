source: backbone
steps: []
classifier: nn
