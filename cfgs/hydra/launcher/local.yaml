defaults:
  - canter_local
