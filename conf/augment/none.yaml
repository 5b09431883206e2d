name: none
transforms: {}
