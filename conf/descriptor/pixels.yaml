layer: pixels
