# RLPD (Ball et al., 2023) as HIL-SERL sets it (Luo et al., 2024). Half of each batch is from dataset.path and
# interventions. RLPD's own setting is agent.num_critics=10 agent.utd_ratio=20 agent.actor_update_freq=20.
defaults: [sac, _self_]
name: rlpd
critic_dims: [256, 256]
actor_dims: [256, 256]
norm: ln
activation: silu
project_weights: false
num_atoms: 1
actor_q: mean
actor_update_freq: 2
gamma: 0.97
entropy_backup: false
lr_end_factor: 1
log_std_min: -5
