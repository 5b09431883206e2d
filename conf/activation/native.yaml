# The activations that the weights were trained with.
_target_: null
