layer: conv2
activations:
  conv2.relu: {name: ab_relu, alpha: 2}
scaling: sum
distance: chi_square
