# robomimic's low-dimensional tasks, for any number of arms. `object` is the simulator's knowledge of the scene.
state: ["obs/*eef_pos", "obs/*eef_quat", "obs/*gripper_qpos", "obs/*object"]
cameras: []
