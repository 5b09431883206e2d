# MobileFaceNet's embedding, with AB-ReLU in place of its last activation.
layer: null
activations:
  conv2.relu: {name: ab_relu, alpha: 1}
mirror: true
