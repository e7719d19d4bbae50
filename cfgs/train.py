"""The top-level settings."""

from dataclasses import dataclass
from typing import Any

from omegaconf import II, MISSING

from canter.buffers.dataset_config import DatasetConfig
from canter.cfgs.learner import LearnerConfig
from canter.utils.options import Config, option

IMITATION_UPDATES = 100_000


@dataclass
class TrainConfig(Config):
    agent: Any = MISSING  # an AgentConfig
    env: Any = MISSING  # an EnvConfig
    dataset: DatasetConfig = option(DatasetConfig(), "Demonstrations or other stored experience.")
    learner: LearnerConfig = option(LearnerConfig(), "Collect with actors in other processes.")
    operator: str | None = option(None, "Who may take over: keyboard, gamepad, scripted or file.py:Class.")

    # The run
    run_dir: str | None = option(None, "The run folder; null is a new one under output/.", path=True)
    resume: bool = option(False, "Continue the run in `run_dir` from its newest checkpoint.")
    trust: bool = option(False, "Let a run from someone else import the code that it names.")
    checkpoint: str | None = option(None, "Start a new run from a run's or checkpoint's weights.", path=True)
    seed: int = option(42, "Seeds the networks, the sampling and the training episodes.", ge=0, lt=2**63)
    debug: bool = option(False, "Shrink the run, to go through every stage in seconds.")
    plugins: list[str] = option([], "Modules or .py files that register outside agents and environments.")

    # The environment, by the names that iQRL's users know
    env_name: str = option(II("env.name"), "Sets `env.name`.")
    task_name: str = option(II("env.task"), "Sets `env.task`.")
    action_repeat: int = option(II("env.action_repeat"), "Sets `env.action_repeat`.", ge=1)
    max_episode_steps: int | None = option(II("env.max_episode_steps"), "Sets `env.max_episode_steps`.", ge=1)

    # The budget. Steps are simulator steps, action repeat included.
    num_episodes: int = option(3000, "Episodes to collect, warm-up included.", ge=0)
    num_steps: int | None = option(None, "Steps to collect; replaces `num_episodes`.", ge=0)
    random_episodes: int = option(10, "Episodes of warm-up, which earn no updates.", ge=0)
    random_steps: int | None = option(None, "Steps of warm-up; replaces `random_episodes`.", ge=0)
    offline_steps: int = option(
        0, f"Updates on the dataset alone, before any collecting; {IMITATION_UPDATES:,} for imitation.", ge=0
    )

    # Collecting
    num_envs: int | None = option(
        None,
        "Environments that collect side by side; null is 1, or all of a factory's batch.",
        ge=1,
        le=65_536,
    )
    env_workers: int | None = option(
        None,
        "Processes that step them; 0 is none, and null shares a built-in simulator among the cores.",
        ge=0,
        le=256,
    )

    # Replay and batches
    buffer_device: str = option(
        "auto",
        "Where replay lives; auto is the learner's device if the simulator is on a GPU.",
        choices=("auto", "cpu", "learner"),
    )
    buffer_size: int = option(10_000_000, "Observations that the replay buffer holds at most.", ge=64)
    demo_share: float = option(0.5, "Share of each batch from the dataset and interventions.", gt=0, lt=1)
    prefetch: int = option(5, "Batches prepared ahead while many updates are owed.", ge=0, le=1000)
    data_workers: int = option(0, "Processes that prepare offline batches; 0 uses a thread.", ge=0, le=256)

    # The machine
    device: str = option("cuda", "cpu, cuda (also ROCm; the CPU if there is no GPU) or cuda:N.")
    precision: str = option("auto", "auto is bf16 where that is faster.", choices=("auto", "fp32", "bf16"))
    compile: bool | str = option(
        "auto",
        "Compile the steps marked pure; auto does if the run is long enough to gain.",
        choices=("auto", True, False),
    )
    cuda_graphs: bool | str = option(
        "auto",
        "Replay each of them as one CUDA graph; auto does on one NVIDIA GPU.",
        choices=("auto", True, False),
    )
    threads: int | None = option(None, "torch's CPU threads; null is torch's own choice, at most 8.", ge=1)

    # Evaluation
    eval_every_episodes: int = option(20, "Collected episodes between evaluations.", ge=1)
    eval_every_steps: int | None = option(None, "Steps between evaluations; replaces the above.", ge=1)
    eval_every_updates: int = option(5000, "Updates between evaluations during `offline_steps`.", ge=1)
    eval_after_updates: int = option(0, "Play no evaluation episodes before this many updates.", ge=0)
    num_eval_episodes: int = option(10, "Episodes per evaluation.", ge=0)
    eval_seed: int = option(
        100_000, "Evaluation episode i always starts from this seed plus i.", ge=0, lt=2**30
    )
    eval_batch_size: int = option(10, "Evaluation episodes that run side by side.", ge=1, le=1024)
    eval_workers: int = option(0, "Processes that step them; 0 steps them in this one.", ge=0, le=256)
    eval_envs: dict[str, dict[str, Any]] = option({}, "More evaluations by name, each as changes to `env`.")
    eval_stop_on_success: bool = option(False, "End an evaluation episode at its first success.")
    valid_samples: int = option(1024, "Windows of the held-out episodes that each evaluation scores.", ge=1)

    # Checkpoints. One is also saved at every evaluation, at a signal and at the end.
    checkpoint_every_seconds: float = option(300.0, "Seconds between checkpoints.", gt=0)
    checkpoint_every_updates: int | None = option(None, "Also save at each multiple of this.", ge=1)
    checkpoint_at: list[int] = option([], "Updates at which to save a checkpoint that is never pruned.", ge=1)
    keep_checkpoints: int = option(
        5, "The newest checkpoints to keep, besides the best and the listed.", ge=2
    )

    # Logging
    verbose: bool = option(False, "Also print the networks and every row of metrics.")
    capture_eval_video: bool = option(False, "Film the first episode of each evaluation.")
    capture_train_video: bool = option(
        False, "Film the first training episode, and one after each evaluation."
    )
    keep_videos: int = option(10, "The newest videos and action plots of each kind to keep.", ge=1)
    log_dormant_neuron_ratio: bool = option(False, "Log the share of nearly silent units at each evaluation.")
    use_tensorboard: bool = option(False, "Also log to TensorBoard, in the run folder.")
    use_wandb: bool = option(False, "Also log to Weights & Biases.")
    run_name: str | None = option(None, "The W&B run's name; null is the agent's name and the time.")
    wandb_project_name: str = option("iqrl", "The W&B project.")
    wandb_entity: str | None = option(None, "The W&B team or user.")
    wandb_group: str | None = option(None, "The W&B group; null is the environment and the agent.")
    wandb_tags: list[str] = option([], "W&B tags.")
    wandb_notes: str | None = option(None, "W&B notes.")
    wandb_mode: str | None = option(
        None, "null follows WANDB_MODE.", choices=("online", "offline", "disabled")
    )

    typed_keys: list[str] = option([], "The keys that the command line set; filled in by canter.")
