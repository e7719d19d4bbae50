"""Whole runs of both agents."""

import math
import shutil
import signal

import imitation_toys as toys
import numpy as np
import pytest
import torch
from imitation_support import column, imitate, made, settings
from support import assert_same_weights, train, weights

from canter import CanterError, load_config, load_policy
from canter.agents.base import observation_at
from canter.agents.common.building import build_agent
from canter.agents.imitation import Imitator
from canter.agents.networks import pretrained
from canter.cfgs.resolve import resolve
from canter.deploy.loading import load_trained
from canter.utils.spec import Feature, Spec

LEARN = [
    "offline_steps=150",
    "agent.batch_size=16",
    "agent.lr=6e-3",
    "agent.logging_freq=50",
    "num_eval_episodes=20",
]
EVERYTHING = [
    *(
        "agent.obs_types=[state,pixels,instruction,goal.state]",
        "agent.vision.colour=0.2",
        "agent.state_noise=0.1",
    ),
    *("agent.goal_steps=[2,3]", "agent.relative_to=[0]"),
]


@pytest.mark.parametrize("agent", ["diffusion", "act"])
@pytest.mark.parametrize("hint", ["instruction", "goal.state", "pixels.front"])
def test_an_instruction_a_goal_or_a_camera_decides_the_action(tmp_path, agent, hint):
    run = imitate(tmp_path, agent, *LEARN, f"agent.obs_types=[state,{hint}]", "agent.relative_to=[0]")
    assert column(run, "eval/episodic_success")[-1] >= 0.9  # ignoring the hint would give 0.5
    if hint == "instruction":
        policy = load_policy(run)
        assert policy({"state": [0.0]}, "go left")[0] < -0.1
        assert policy({"state": [0.0]}, "go right")[0] > 0.1  # with no reset: the old chunk is void


@pytest.mark.parametrize("agent", ["diffusion", "unet", "act"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, agent, monkeypatch):
    options = [*EVERYTHING, "eval_every_updates=4", *["agent.dropout=0.1"] * (agent == "act")]
    whole, update = imitate(tmp_path / "whole", agent, *options), Imitator.update

    def stopping(self, batch):
        if self.counters["updates"] == 2:
            signal.raise_signal(signal.SIGTERM)
        return update(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Imitator, "update", stopping)
        imitate(tmp_path / "broken", agent, *options)
    monkeypatch.setattr(pretrained, "encode_texts", None)  # each instruction was encoded once, at the start
    resumed = train(tmp_path / "broken", "resume=true")
    assert_same_weights(whole.dir, resumed.dir)
    assert column(whole, "train/loss") == column(resumed, "train/loss")


def test_the_rate_warms_up_and_decays_and_data_workers_change_nothing(tmp_path):
    options = ["env=none", "offline_steps=40", "agent.warmup_steps=3", "agent.lr=0.1"]
    run = imitate(tmp_path / "a", "diffusion", *options)
    expected = [0.025, 0.05, 0.075] + [0.05 * (1 + math.cos(math.pi * step / 37)) for step in range(37)]
    assert column(run, "train/lr") == pytest.approx(expected, abs=1e-7)
    assert column(run, "train/epochs")[-1] == 40 * 8 / 200
    assert {"train/grad_norm", "train/samples", "time/data_ms", "time/update_ms", "time/memory_gb"} <= set(
        run.rows()[0]
    )
    assert_same_weights(run.dir, imitate(tmp_path / "b", "diffusion", *options, "data_workers=2").dir)


def test_the_default_budget_starts_a_run_and_never_changes_a_resumed_ones(tmp_path):
    command = [each for each in settings("act", "env=none", "debug=true") if "offline_steps" not in each]
    assert train(tmp_path / "new", *command, "resume=true").checkpoint("last").name == "8"
    train(tmp_path / "short", *command, "offline_steps=3")
    assert train(tmp_path / "short", *command, "resume=true").checkpoint("last").name == "3"


def test_a_longer_budget_on_resume_stretches_the_schedule(tmp_path):
    imitate(tmp_path, "act", "env=none", "agent.lr_schedule=linear", "agent.lr=0.01")
    rates = column(train(tmp_path, "resume=true", "offline_steps=12"), "train/lr")
    assert rates[6:] == pytest.approx([0.006, 0.005, 0.004, 0.003, 0.002, 0.001])


@pytest.mark.parametrize("agent", ["unet", "act"])
def test_bf16_is_close_to_float32(tmp_path, agent):
    options = ["env=none", "offline_steps=2", "agent.obs_types=[state,pixels.top,goal.pixels.top]"]
    exact, rounded = (
        column(imitate(tmp_path / precision, agent, *options, f"precision={precision}"), "train/loss")
        for precision in ("fp32", "bf16")
    )
    assert exact != rounded == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_pretrained_trunk_is_frozen_or_tuned_and_then_needs_no_source(tmp_path, frozen):
    import safetensors.torch

    source = shutil.copytree(made(toys.image_model), tmp_path / "model")
    published = safetensors.torch.load((source / "model.safetensors").read_bytes())
    options = ["agent.obs_types=[pixels]", f"agent.vision.trunk={source}", f"agent.vision.frozen={frozen}"]
    run = imitate(tmp_path / "run", "diffusion", "env=none", *options)
    shutil.rmtree(source)
    ours = load_trained(run, "last", "cpu").policy.inputs.trunks[0].trunk.model.state_dict()
    moved = {key for key in published if not torch.equal(ours[key], published[key])}
    assert moved == (set() if frozen else {key for key in published if key.endswith(("weight", "bias"))})
    torch.testing.assert_close(dict(ours), published, atol=1e-4, rtol=0)  # `trunk_lr`, not `lr`
    assert column(train(run.dir, "resume=true", "offline_steps=7"), "update")[-1] == 7


def test_a_policy_file_alone_starts_a_run_on_other_instructions(tmp_path):
    options = ["env=none", "agent.obs_types=[state,instruction]", "agent.relative_to=[0]"]
    first = imitate(tmp_path / "first", "diffusion", *options)
    start = f"checkpoint={first.checkpoint() / 'policy.safetensors'}"
    other = f"dataset.path={toys.demonstrate(tmp_path / 'set', 2, ['go now', 'go right', 'go left'])}"
    tuned = imitate(tmp_path / "tuned", "diffusion", *options, start, other, "agent.lr=1e-9")
    before, after = weights(first.dir), weights(tuned.dir)
    for key in ("denoiser.last.weight", "inputs.coordinates.action.radius", "inputs.instructions.mean"):
        torch.testing.assert_close(after[f"training/trained.{key}"], before[f"policy/{key}"])
    table = "policy/inputs.instructions.table"
    torch.testing.assert_close(after[table][[2, 1]], before[table])


def test_several_environments_after_a_warm_up_with_videos_and_best_checkpoints(tmp_path):
    run = imitate(
        tmp_path,
        "act",
        *(*LEARN, "agent.obs_types=[state,instruction]", "eval_every_updates=50", "eval_after_updates=100"),
        *("+eval_envs.left.instruction='go left'", "eval_stop_on_success=true", "capture_eval_video=true"),
        *("keep_videos=1", "eval_workers=1"),
    )
    assert [row["update"] for row in run.rows('"eval/')] == [100, 150]
    assert column(run, "eval/episodic_return")[-1] == 1  # each episode stopped at its first success
    assert column(run, "eval_left/episodic_success")[-1] == 0.5
    assert sorted(path.name for path in run.videos) == ["eval-000000150.mp4", "eval_left-000000150.mp4"]
    assert run.checkpoint("best") == run.checkpoint("best_success") == run.checkpoint(150)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env=pusht"], "actions have 1 numbers, but those of pusht have 2"),
        (["agent.obs_types=[pixels]", "dataset.image_size=[8,8]"], r"pixels.front \[8, 8, 3\]"),
        (["agent.obs_types=[state,goal.pixels.top]"], "observation goal.pixels.top"),
        (["agent.obs_types=[state,instruction]", "+env.kwargs.speaks=false"], "Set env.instruction"),
        (
            ["agent.obs_types=[state,instruction]", "+eval_envs.mute.kwargs.speaks=false"],
            "eval_envs.mute gives none",
        ),
        (["dataset.action_offset=[100]"], "averages 100"),
        (["agent.n_action_steps=4"], "more than the 3 actions"),
        (["agent.relative_to=[3]"], "names columns of `state`, which has 1"),
        (["agent.accumulate=3"], "agent.accumulate=3"),
        (["agent.denoiser=unet", "agent.horizon=5"], "of 2 in agent.horizon"),
        (["agent.vision.frozen=true"], "would keep random weights"),
        (["agent.obs_types=[pixels]", "agent.vision.crop=0.1"], "cannot take images"),
        (["agent.obs_types=[pixels]", "agent.vision.trunk=/no/such/model"], "Cannot load agent.vision.trunk"),
        (["agent.goal_steps=[2]"], "needs goals"),
        (["agent.mirror=true"], "can flip only"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_folder_exists(tmp_path, overrides, message):
    with pytest.raises(CanterError, match=message):
        imitate(tmp_path / "run", "diffusion", *overrides)
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_the_default_environment_is_never_used_by_accident(tmp_path):
    with pytest.raises(CanterError, match="env=none"):
        train(tmp_path, *(each for each in settings("act") if each not in toys.ENV))


@pytest.mark.parametrize(
    "recipe",
    [
        "pusht-state",
        "pusht-act",
        "pusht-image",
        "diffusion-keypoints",
        "diffusion-image",
        "droid",
        "act-aloha",
    ],
)
def test_each_recipe_updates_and_acts(recipe):
    cfg = resolve(load_config(f"recipe={recipe}", "dataset.path=data", "device=cpu")).agent
    if cfg.vision.trunk != "small":
        cfg.vision.trunk = str(made(toys.image_model))
    if cfg.kind == "diffusion":
        cfg.widths, cfg.sampling_steps = [8] * len(cfg.widths), 2
    else:
        cfg.width = cfg.feedforward = 16
    stats = {"mean": [0.0], "std": [1.0], "min": [-1.0], "max": [1.0]}
    known = {
        key: {name: value * size for name, value in stats.items()}
        for key, size in (("state", 5), ("action", 2))
    }
    agent = build_agent(
        cfg,
        Spec({"state": Feature((5,)), "pixels": Feature((32, 32, 3), "uint8")}, [-1.0] * 2, [1.0] * 2, known),
    )
    batch = toys.toy_batch(agent, 2)
    assert agent.update(batch)["grad_norm"] > 0
    assert np.shape(agent.policy(observation_at(batch, 0)).detach()) == (2, cfg.n_action_steps, 2)
