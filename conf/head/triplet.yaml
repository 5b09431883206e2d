_target_: faceprobe.models.heads.triplet.TripletHead
margin: 0.2
mining: semihard  # or hard, all
