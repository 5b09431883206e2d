layer: pool5
