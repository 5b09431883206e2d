_target_: faceprobe.RBFHead
spread: variance
centres: class_means
sigma: null  # for spread=fixed
centres_per_class: 3  # for centres=kmeans
scale: 10.0
