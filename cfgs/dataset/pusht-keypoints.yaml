# Diffusion Policy's PushT zarr, from the block's nine keypoints followed by agent xy.
state: [keypoint, "state:0:2"]
cameras: []
fps: 10
