import json
import shutil
import subprocess
import sys
import zipfile

import imitation_toys as toys
import numpy as np
import pytest
import torch
from imitation_support import imitate, made
from support import REACH, SHORT, TINY, train

from canter import CanterError, load_policy
from canter.cli import main
from canter.deploy.loading import load_trained
from canter.envs.observations import gather
from canter.utils.devices import has_compiler

SEEN = "agent.obs_types=[state,pixels,instruction,goal.state]"
ALONE = """
import sys, torch
torch.manual_seed(0)
print(torch.export.load(sys.argv[1]).module()({"state": torch.ones(1, 2, 1) / 2})[0, 0, 0].item())
assert "canter" not in sys.modules
"""


def play(policy, steps=5):
    env = toys.TwoGoals()
    observation, actions = env.reset(seed=1)[0], []
    policy.reset()
    torch.manual_seed(0)
    for _ in range(steps):
        actions.append(policy(observation))
        observation = env.step(actions[-1])[0]
    return np.array(actions)


@pytest.mark.parametrize("agent", ["unet", "act"])
def test_an_export_acts_like_its_run_with_the_run_the_data_and_the_models_gone(tmp_path, agent):
    sources = {"dataset.path": toys.demonstrate, "agent.text_encoder": toys.text_model}
    sources |= {"agent.vision.trunk": toys.image_model} if agent == "act" else {}
    copies = [
        f"{key}={shutil.copytree(made(maker), tmp_path / 'sources' / key)}" for key, maker in sources.items()
    ]
    run = imitate(tmp_path / "run", agent, SEEN, "agent.relative_to=[0]", *copies)
    shutil.rmtree(tmp_path / "sources")
    expected, loaded = play(load_policy(run.dir)), load_trained(run, "best", "cpu")
    main(["export", str(run.dir), str(tmp_path / "out")])
    shutil.rmtree(run.dir)
    np.testing.assert_allclose(play(load_policy(tmp_path / "out")), expected, atol=1e-6)

    description = json.loads((tmp_path / "out" / "policy.json").read_text())
    program = torch.export.load(tmp_path / "out" / "policy.pt2").module()
    first = gather(toys.TwoGoals().reset(seed=1)[0])
    first["instruction"] = description["spec"]["instructions"].index("go right")
    for rows in 3, 1:
        seen = {key: torch.tensor(first[key]) for key in description["spec"]["observations"]}
        seen = {key: value.expand(rows, description["history"], *value.shape) for key, value in seen.items()}
        chunks = []
        for policy in program, loaded.policy:
            torch.manual_seed(0)
            chunks.append(policy(seen))
        torch.testing.assert_close(*chunks)
    np.testing.assert_allclose(chunks[0][0].detach(), expected[:2], atol=1e-5)
    with zipfile.ZipFile(tmp_path / "out" / "policy.pt2") as archive:
        assert not any(
            b'"use_pickle": true' in archive.read(n) or b"data.pkl" in archive.read(n)
            for n in archive.namelist()
        )


@pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")
@pytest.mark.parametrize("agent", ["diffusion", "act"])
def test_a_compiled_policy_acts_the_same(tmp_path, agent, caplog):
    run = imitate(tmp_path, agent, "env=none", "agent.obs_types=[state]")
    with caplog.at_level("INFO"):
        compiled = play(load_policy(run, compile=True))
    assert "Compiling " in caplog.text
    assert "runs as it is" not in caplog.text
    np.testing.assert_allclose(compiled, play(load_policy(run)), atol=1e-4)


def test_the_program_runs_without_canter_and_nothing_is_overwritten(tmp_path):
    goal = ["agent.obs_types=[state,goal.state]", "agent.default_goal=[1]"]
    run = imitate(tmp_path / "run", "diffusion", "env=none", *goal)
    main(["export", str(run.dir), str(tmp_path / "out")])
    printed = subprocess.check_output([sys.executable, "-I", "-c", ALONE, tmp_path / "out" / "policy.pt2"])
    policy = load_policy(run)
    actions = []
    for seen in {"state": [0.5], "goal.state": [1]}, {"state": [0.5], "goal.state": [-1]}, [0.5]:
        torch.manual_seed(0)
        actions.append(policy(seen)[0])  # a new goal voids the queued actions
    assert float(printed) == pytest.approx(actions[0], abs=1e-5) == actions[2]
    assert actions[0] != actions[1]
    with pytest.raises(SystemExit, match="not an empty folder"):
        main(["export", str(run.dir), str(tmp_path / "out")])
    with pytest.raises(CanterError, match="trained without instructions"):
        policy({"state": [0.5]}, "go left")


@pytest.mark.parametrize("agent", ["iqrl", "sac"])
def test_agents_that_learn_from_rewards_export_too(tmp_path, agent):
    run = train(tmp_path / "run", *REACH, *TINY[agent], *SHORT, "num_episodes=3")
    main(["export", str(run.dir), str(tmp_path / "out")])
    chunk = torch.export.load(tmp_path / "out" / "policy.pt2").module()({"state": torch.ones(1, 1, 1)})
    assert chunk.item() == pytest.approx(load_policy(run)([1.0])[0], abs=1e-6)
    assert chunk.item() == pytest.approx(load_policy(tmp_path / "out")([1.0])[0], abs=1e-6)


def test_bad_observations_are_refused_and_a_new_instruction_is_encoded(tmp_path):
    policy = load_policy(imitate(tmp_path, "act", SEEN, "env=none"))
    good = gather(toys.TwoGoals().reset(seed=0)[0])
    for change, message in [
        ({"state": [np.nan]}, "state is not finite"),
        ({"state": [0, 0]}, r"needs the observation state \[1\]"),
        ({"pixels.top": good["pixels.top"] - 0.5}, "Give it as uint8 or from 0 to 1"),
        ({"instruction": 1}, "must be text"),
    ]:
        with pytest.raises(CanterError, match=message):
            policy(good | change)
    known, same, new = (policy(good, text) for text in ("go left", "GO left", "go right now"))
    assert known == pytest.approx(same, abs=1e-4)
    assert known != pytest.approx(new, abs=1e-4)
