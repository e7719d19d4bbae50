# ACT's episode files: joint positions, every camera, and the two arms' targets without a mobile base's.
state: [qpos]
actions: [action]
fps: 50
