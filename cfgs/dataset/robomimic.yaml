# robomimic's low-dimensional tasks with one arm. `object` is the simulator's knowledge of the scene.
state: [robot0_eef_pos, robot0_eef_quat, robot0_gripper_qpos, object]
cameras: []
