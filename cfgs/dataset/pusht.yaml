# Diffusion Policy's PushT zarr, from state: agent xy, block xy and block angle.
state: [state]
cameras: []
fps: 10
