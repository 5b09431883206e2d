layer: conv2
activations:
  conv2.relu: {name: ab_relu, alpha: 1}
scaling: sum
distance: chi_square
