"""`checkpoint=` keeps what was learnt, and fits the new data."""

import shutil
import sys

import imitation_toys
import numpy as np
import pytest
import torch
from imitation_support import imitate, made
from named_toys import JOINTS, ROBOT, named_demonstrations, reading
from support import ROOT, SHORT, TINY, assert_same_weights, train, weights

from canter import CanterError, load_policy
from canter.agents.networks.actions import KNEE, ActionScale
from canter.agents.networks.coordinates import Scale
from canter.cfgs.registry import AGENTS
from canter.deploy.export import export
from canter.runs import architecture
from canter.runs.finetuning import continued
from canter.utils.options import settings_of
from canter.utils.spec import Feature, Spec

OLD = [reading(seed, step) for seed in range(3) for step in range(3)]
FROZEN = ["env=none", "offline_steps=1", "agent.lr=1e-9", "device=cpu", "precision=fp32"]
WARM_UP = [*ROBOT, "num_episodes=1", "num_eval_episodes=1", "device=cpu"]  # which makes no update


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr("canter.training.train._draw_curves", lambda *_: None)


def actions(run, rows=OLD, *text):
    policy, found = load_policy(run, "last"), []
    for row in rows:
        policy.reset()
        torch.manual_seed(0)
        found.append(policy(row, *text))
    return np.array(found)


def log_of(run):
    return (run.dir / "train.log").read_text()


@pytest.fixture(scope="module")
def sac(tmp_path_factory):
    settings = [*TINY["sac"], *ROBOT, *SHORT, "agent.activation=silu", "checkpoint_at=[2]", "num_episodes=4"]
    return train(tmp_path_factory.mktemp("sac"), *settings, "eval_every_episodes=1")


@pytest.fixture(scope="module")
def imitator(tmp_path_factory):
    settings = [f"dataset.path={made(named_demonstrations)}", "env=none", "offline_steps=60", "agent.lr=1e-2"]
    return imitate(
        tmp_path_factory.mktemp("act"), "act", *settings, "checkpoint_at=[30,58,59]", "agent.decay_steps=60"
    )


def test_the_architecture_is_inherited_and_other_choices_stay(tmp_path, sac):
    for name, chosen in {"bare": [], "preset": ["agent=sac-classic"]}.items():
        run = train(tmp_path / name, *WARM_UP, f"checkpoint={sac.dir}", "agent.gamma=0.5", *chosen)
        agent = run.config["agent"]
        assert (agent["kind"], agent["actor_dims"], agent["activation"], agent["gamma"]) == (
            "sac",
            [32],
            "silu",
            0.5,
        )
        np.testing.assert_array_equal(actions(run), actions(sac))
        assert weights(run.dir)["training/critics.output.weight"].equal(
            weights(sac.dir)["training/critics.output.weight"]
        )
    assert "The checkpoint sets" in log_of(run)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent=iqrl", "holds agent=sac, not agent=iqrl"),
        ("agent=sac agent.actor_dims=[64]", r"agent.actor_dims=\[64\] does not fit .* which has \[32\]"),
        ("agent=sac agent.activation=relu", "agent.activation=relu does not fit .* which has silu"),
        ("+env.kwargs.motors=[lift]", r"state \[4\] -> 3 actions, but this run has state \[4\] -> 1 actions"),
    ],
)
def test_a_conflict_is_one_line_and_leaves_no_folder(tmp_path, sac, overrides, message):
    with pytest.raises(CanterError, match=message) as refusal:
        train(tmp_path / "run", *WARM_UP, f"checkpoint={sac.dir}", *overrides.split())
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_the_architectures_keys_are_settings():
    for kind, keys in (*architecture._POLICY.items(), *architecture._TRAINING.items()):
        assert set(keys.split()) <= settings_of(kind()).keys()


def test_a_dataset_can_be_added_and_removed(tmp_path, sac):
    data = f"dataset.path={named_demonstrations(tmp_path / 'set', reward=100)}"
    added = train(tmp_path / "added", *WARM_UP, f"checkpoint={sac.dir}", data)
    np.testing.assert_array_equal(actions(added), actions(sac))
    assert (
        weights(added.dir)["training/reward_scale.scale"] >= 100 * sum(0.98**t for t in range(6)) / 5 - 1e-3
    )
    assert train(added.dir, "resume=true", "num_episodes=2").status["state"] == "finished"

    first = train(tmp_path / "first", *TINY["sac"], *SHORT, *WARM_UP, data)
    removed = train(tmp_path / "removed", *WARM_UP, f"checkpoint={first.dir}")
    assert weights(removed.dir)["policy/inputs.mean"].tolist() == pytest.approx([10, 20, 30, 0.5], abs=0.5)
    np.testing.assert_array_equal(actions(removed), actions(first))
    assert train(removed.dir, "resume=true", "num_episodes=2").status["state"] == "finished"


@pytest.mark.parametrize("limit", [0.1, 5])
def test_other_action_bounds_keep_the_actions_that_they_allow(tmp_path, sac, limit):
    run = train(tmp_path, *WARM_UP, f"checkpoint={sac.dir}", f"+env.kwargs.limit={limit}")
    before, after = actions(sac), actions(run)
    unsaturated = np.abs(before) <= 2 * KNEE
    assert (unsaturated & (np.abs(before) > 0.1)).any()
    np.testing.assert_allclose(after[unsaturated], before.clip(-limit, limit)[unsaturated], atol=1e-6)
    assert np.abs(after).max() <= np.float32(limit)


def test_a_tuned_run_resumes_exactly(tmp_path, sac, imitator):
    moved = named_demonstrations(tmp_path / "set", shift=1.0)
    online = [*WARM_UP, "+env.kwargs.limit=5", "random_episodes=1"]
    for name, source, settings, budget in (
        ("sac", sac, online, "num_episodes"),
        ("act", imitator, ["env=none", "device=cpu", "agent=act", "agent.decay_steps=3"], "offline_steps"),
    ):
        settings = [*settings, f"checkpoint={source.dir}", f"dataset.path={moved}"]
        part = train(tmp_path / f"{name}-part", *settings, f"{budget}=2")
        train(part.dir, "resume=true", f"{budget}=3")
        assert_same_weights(part.dir, train(tmp_path / name, *settings, f"{budget}=3").dir)


def test_the_action_scale_reaches_new_bounds_and_can_be_inverted():
    first = Spec({"state": Feature((1,))}, [-1.0, 0.0, -5.0], [1.0, 2.0, 5.0])
    scale = ActionScale(continued(Spec(first.observations, [-3.0, 0.5, -0.1], [1.0, 4.0, 0.1]), first, True))
    unit = torch.tensor([-1, -0.95, 0, 0.9, 1])[:, None].expand(-1, 3)
    expected = torch.tensor([[-3, -1.95, 0, 0.9, 1], [0.5, 0.5, 1, 1.9, 4], [-0.1, -0.1, 0, 0.1, 0.1]]).T
    torch.testing.assert_close(scale.to_robot(unit), expected)
    torch.testing.assert_close(scale.to_robot(scale.to_unit(expected)), expected)


def test_a_moved_joint_loses_nothing_and_is_reached(tmp_path, imitator):
    moved = [
        f"checkpoint={imitator.dir}",
        f"dataset.path={named_demonstrations(tmp_path / 'set', shift=1.0)}",
    ]
    before = actions(imitator)
    inside = before[:, 0] < imitator.spec.action_high[0]  # the others were clipped to the old range
    frozen = train(tmp_path / "frozen", *moved, *FROZEN)
    assert frozen.config["agent"]["decay_steps"] is None
    np.testing.assert_allclose(actions(frozen)[inside], before[inside], atol=1e-5)
    tuned = train(tmp_path / "tuned", *moved, "env=none", "offline_steps=80", "device=cpu")
    rows = [row | {JOINTS[0]: row[JOINTS[0]] + 1} for row in OLD]
    wanted = [0.5 * (row[JOINTS[0]] - 10) + 1 for row in OLD]
    assert np.abs(actions(tuned, rows)[:, 0] - wanted).mean() < 0.2
    assert actions(tuned, rows)[:, 0].max() > imitator.spec.action_high[0] + 0.5


def test_a_constant_that_begins_to_vary_gets_a_scale():
    def fitted(low, high):
        return Scale(2).set_stats({"mean": low, "std": low, "min": low, "max": high}, by_range=True)

    scale = fitted([0.0, 7.0], [2.0, 7.0])
    scale.cover(fitted([1.0, 7.0], [5.0, 107.0]))
    assert scale(torch.tensor([[0.0, 7], [5, 107]])).tolist() == [[-1, 0], [4, 1]]
    assert (scale.low.tolist(), scale.high.tolist()) == ([-1, 0], [4, 1])


def test_an_objects_frame_keeps_its_landmark_and_its_scale():
    from canter.agents.networks.object_frame import ObjectFrame

    def spec(size):
        stats = {"state": {"mean": [size] * 5, "std": [size] * 5, "min": [0] * 5, "max": [2 * size] * 5}}
        return Spec({"state": Feature((5,))}, [0.0] * 2, [2 * size] * 2, stats)

    second = continued(spec(3.0), spec(1.0), False)
    frames = [
        ObjectFrame(each, [0, 1], [2, 3, 4], False)
        for each in (spec(1.0), continued(spec(4.0), second, False))
    ]
    state = torch.rand(3, 2, 5)
    assert frames[0](state, None).equal(frames[1](state, None))


def test_one_instruction_in_place_of_several(tmp_path):
    first = imitate(tmp_path / "first", "act", "env=none", "agent.obs_types=null", "agent.name=instructions")
    one = imitation_toys.demonstrate(tmp_path / "set", 1, ["go left"])
    tuned = train(tmp_path / "tuned", f"checkpoint={first.dir}", f"dataset.path={one}", *FROZEN)
    assert tuned.spec.instructions == ["go left"]
    rows = [imitation_toys.TwoGoals().reset(seed=seed)[0] for seed in (0, 1)]
    np.testing.assert_allclose(actions(tuned, rows), actions(first, rows), atol=1e-5)


def test_pruning_and_exporting_change_nothing_for_an_imitator(tmp_path, imitator):
    pruned = shutil.copytree(imitator.dir, tmp_path / "copy", symlinks=True) / "checkpoints/60"
    (pruned / "training.safetensors").unlink()
    settings = [f"dataset.path={made(named_demonstrations)}", "env=none", "offline_steps=2", "device=cpu"]
    whole = train(tmp_path / "whole", f"checkpoint={imitator.dir}", *settings)
    for name, source in {"pruned": pruned, "exported": export(imitator, tmp_path / "out", "last")}.items():
        assert_same_weights(train(tmp_path / name, f"checkpoint={source}", *settings).dir, whole.dir)


def test_a_pruned_checkpoint_says_that_the_critics_are_gone(tmp_path, sac):
    run = train(tmp_path, *WARM_UP, f"checkpoint={sac.dir}/checkpoints/2")
    assert "WARNING Loaded only the policy" in log_of(run)
    key = "policy/actor.output.weight"
    assert weights(run.dir)[key].equal(weights(sac.dir, "2")[key])


PLUGIN = """
import torch
from canter import register_agent
from td3 import TD3, TD3Config

class Config(TD3Config):
    def build(self, spec):
        return Extended(self, spec)

class Extended(TD3):
    def __init__(self, cfg, spec):
        super().__init__(cfg, spec)
        self.heads, self.log_alpha = [torch.nn.Linear(1, 1)], torch.zeros(1, requires_grad=True)
        self.other = torch.optim.Adam([*self.heads[0].parameters(), self.log_alpha], 0.1)
        self.schedule_of_other = torch.optim.lr_scheduler.ExponentialLR(self.other, 0.5)

    def update(self, batch):
        seen = {"alpha": self.log_alpha.item(), "bias": self.heads[0].bias.item()}
        seen |= {"rate": self.schedule_of_other.get_last_lr()[0], "moments": len(self.critic_optimiser.state)}
        self.other.zero_grad()
        (self.log_alpha + self.heads[0].bias).sum().backward()
        self.other.step()
        self.schedule_of_other.step()
        return super().update(batch) | seen

register_agent("extended", Config)
"""


def test_an_outside_agent_keeps_its_networks_and_needs_trust_if_it_is_a_strangers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    (plugin := tmp_path / "extended_td3.py").write_text(PLUGIN)
    budget = [*ROBOT, *SHORT, "num_episodes=3", "agent.logging_freq=1"]
    first = train(tmp_path / "first", f"plugins=[{plugin}]", "agent=extended", "agent.width=8", *budget)
    monkeypatch.delitem(AGENTS, "extended")
    monkeypatch.delitem(sys.modules, "extended_td3")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    with pytest.raises(CanterError, match="trust=true"):
        train(tmp_path / "tuned", f"checkpoint={first.dir}", *budget)
    assert "extended_td3" not in sys.modules

    tuned = train(tmp_path / "tuned", f"checkpoint={first.dir}", "trust=true", *budget, "seed=1")
    assert str(plugin) in tuned.config["plugins"]
    old, new = first.rows("train/alpha"), tuned.rows("train/alpha")[0]
    for key in "train/alpha", "train/bias":
        assert new[key] == pytest.approx(old[-1][key] - old[-1]["train/rate"], abs=1e-5)
    assert (new["train/rate"], new["train/moments"]) == (pytest.approx(0.1), 0)
