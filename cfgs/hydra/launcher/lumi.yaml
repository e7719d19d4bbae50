# From LUMI's user guide and its AI guide. None of it has been run on LUMI.
defaults:
  - slurm
  - _self_

account: ${oc.env:SBATCH_ACCOUNT,null}
account_pattern: project_\d+
partition: small-g

# Slurm counts each half of an MI250X (a GCD) as a GPU. These are one GCD's share of a node.
gpus_per_node: ${.tasks_per_node}
cpus_per_task: 7
mem_gb: null
mem_per_gpu: 60G

container: ${oc.env:SINGULARITY_CONTAINER,null}  # the image that you submit from, if any
container_command: [singularity, run]
mujoco_gl: osmesa  # the MI250X does no graphics
setup:
  - module use /appl/local/laifs/modules
  - module load lumi-aif-singularity-bindings
  - export MIOPEN_USER_DB_PATH=/tmp/miopen-$USER-$SLURM_JOB_ID
  - export MIOPEN_CUSTOM_CACHE_DIR=$MIOPEN_USER_DB_PATH
  - export NCCL_SOCKET_IFNAME=hsn NCCL_NET_GDR_LEVEL=3
  # Home holds only 20 GB, so the caches move. The user's token and downloads stay where they are.
  - test "$XDG_CACHE_HOME$HF_HOME" || export HF_HOME=$HOME/.cache/huggingface
  - test "$XDG_CACHE_HOME$TORCH_HOME" || export TORCH_HOME=$HOME/.cache/torch
  - test "$XDG_CACHE_HOME" || export XDG_CACHE_HOME=/scratch/$SLURM_JOB_ACCOUNT/$USER/cache
  - test "$WANDB_CACHE_DIR" || export WANDB_CACHE_DIR=$XDG_CACHE_HOME/wandb
  - test "$WANDB_DATA_DIR" || export WANDB_DATA_DIR=$XDG_CACHE_HOME/wandb

partitions:
  small-g: {timeout_min: 4320, jobs: 210, nodes: 4, cores: 56, gpus: 8, mem_gb: 480}
  standard-g: {timeout_min: 2880, jobs: 210, nodes: 1024, cores: 56, gpus: 8, mem_gb: 480}
  dev-g: {timeout_min: 180, jobs: 2, nodes: 32, cores: 56, gpus: 8, mem_gb: 480}
  small: {timeout_min: 4320, jobs: 220, nodes: 4, cores: 128, gpus: 0}
  standard: {timeout_min: 2880, jobs: 120, nodes: 512, cores: 128, gpus: 0}
