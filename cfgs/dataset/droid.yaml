# DROID in RLDS. The action is position, 6D rotation and gripper.
state: [cartesian_position, gripper_position]
cameras: ["exterior_image_1_left:exterior_1", "exterior_image_2_left:exterior_2"]
image_size: [128, 128]
actions:
  - "action_dict/cartesian_position:0:3"
  - "action_dict/cartesian_position:3:6:euler"
  - action_dict/gripper_position
only_successful: true
subsample_length: 100
fps: 15
