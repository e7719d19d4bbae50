# robomimic's image tasks with one arm: a fixed camera and the wrist's.
state: [robot0_eef_pos, robot0_eef_quat, robot0_gripper_qpos]
cameras: ["agentview_image:agentview", "robot0_eye_in_hand_image:robot0_eye_in_hand"]
