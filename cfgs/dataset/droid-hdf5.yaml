# DROID's converted HDF5 files, shaped exactly as `droid`, so that the two can be mixed.
state: [observation/robot_state/cartesian_position, observation/robot_state/gripper_position]
cameras: ["varied_camera_1_left_image:exterior_1", "varied_camera_2_left_image:exterior_2"]
image_size: [128, 128]
actions:
  - "action/cartesian_position:0:3"
  - "action/cartesian_position:3:6:euler"
  - action/gripper_position
only_successful: true
subsample_length: 100
