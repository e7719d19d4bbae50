# XQC's design, tuned on walker-walk to learn soon on a laptop CPU. With two critics it learnt much later.
defaults: [sac, _self_]
name: sac-small
critic_dims: [128, 128, 128]
actor_dims: [128, 128]
num_critics: 1
q_sample_size: 1
num_atoms: 51
batch_size: 128
gamma: 0.98
lr: 3e-3
tau: 0.1
utd_ratio: 1
actor_update_freq: 2
