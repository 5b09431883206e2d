# MobileFaceNet's last activation, used as the AB-ReLU paper uses VGGFace's.
layer: conv2
scaling: sum
distance: chi_square
