# The backbone's last layer, summed with the mirror image's if the backbone is used that way.
layer: null
