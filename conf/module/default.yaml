_target_: faceprobe.FaceModule
