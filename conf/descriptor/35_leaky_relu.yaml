layer: relu7
activations:
  relu7: {name: leaky_relu, negative_slope: 0.01}
scaling: sum
distance: chi_square
absolute: true
