# XQC's design at a size that suits a laptop CPU.
defaults: [sac, _self_]
name: sac-small
critic_dims: [128, 128, 128]
actor_dims: [128, 128]
batch_size: 128
nstep: 3
lr: 1e-3
tau: 0.01
utd_ratio: 1
actor_update_freq: 2
