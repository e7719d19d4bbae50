# ACT's episode files for two arms: joint positions, and cameras named as in the file.
state: [observations/qpos]
actions: [action]
cameras: ["top:top"]
