# The textbook SAC of Haarnoja et al. (2018).
defaults: [sac, _self_]
name: sac-classic
critic_dims: [256, 256]
actor_dims: [256, 256]
norm: none
project_weights: false
num_atoms: 1
utd_ratio: 1
actor_update_freq: 1
lr_end_factor: 1
init_temperature: 1
target_entropy: -1
log_std_min: -5
