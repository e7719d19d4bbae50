# Diffusion Policy's PushT zarr, from the camera. The block's pose stays hidden from the policy.
state: ["state:0:2"]
fps: 10
