"""Opening someone's run imports none of their code until the user says so. One's own runs need no flag."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from support import REACH, ROOT, SHORT, TINY, train

from canter import CanterError, Run, load_policy
from canter.cfgs.registry import AGENTS
from canter.cli import main
from canter.reports import load_results
from canter.runs.resume import policy_settings, saved_config
from canter.utils.imports import import_source

ARM = "from toys import Reach as Arm\n"
AGENT = """
from dataclasses import dataclass
from canter import register_agent
from canter.agents.sac import SACConfig

@dataclass
class MineConfig(SACConfig):
    pass

register_agent("mine", MineConfig)
"""
MODULES = ("trust_arm", "trust_agent", "trust_theirs")


def forget():
    """As if in a new process."""
    AGENTS.pop("mine", None)
    for name in MODULES:
        sys.modules.pop(name, None)


def imported():
    return [name for name in MODULES if name in sys.modules]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "trust_arm.py").write_text(ARM)
    (folder / "trust_agent.py").write_text(AGENT)
    agent = [f"plugins=[{folder}/trust_arm.py,{folder}/trust_agent.py]", "agent=mine", *TINY["sac"][1:]]
    env = ["env=custom", f"env.factory={folder}/trust_arm.py:Arm", "max_episode_steps=5"]
    path = list(sys.path)
    yield train(folder / "run", *agent, *env, *SHORT, "num_episodes=3", "trust=true").dir
    sys.path[:] = path
    forget()


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    """A moved copy of the user's own run."""
    forget()
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != str(original.parent)])
    (tmp_path / "trust_theirs.py").write_text(ARM)
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original, tmp_path / "moved", symlinks=True)


@pytest.fixture
def theirs(run, tmp_path, monkeypatch):
    """The same run, opened by another user."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    return run


def edit(path, change):
    data = yaml.safe_load(path.read_text())
    change(data)
    path.write_text(json.dumps(data) if path.suffix == ".json" else yaml.safe_dump(data))


def test_ones_own_run_needs_no_flag_when_moved_edited_or_without_its_status(run):
    edit(run / "config.yaml", lambda config: config["agent"].update(lr=0.01))
    (run / "status.json").write_text("")
    main(["eval", str(run), "--episodes=1"])
    forget()
    assert train(run, "resume=true", "num_episodes=4").checkpoint("last").name == "20"


def test_nothing_that_opens_someones_run_imports_their_code(theirs):
    edit(theirs / "config.yaml", lambda config: config.update(trust=True))
    edit(theirs / "status.json", lambda status: status["changes"].update(trust=True))
    for command in (
        ["eval", theirs],
        ["export", theirs, "out"],
        ["train", f"run_dir={theirs}", "resume=true"],
    ):
        with pytest.raises(SystemExit, match=r"trust_agent\.py.*add --trust"):
            main(list(map(str, command)))
    with pytest.raises(CanterError, match="trust=True"):
        load_policy(theirs)
    assert load_results(theirs).scores["seeds"].tolist() == [1]
    main(["data", "convert", str(theirs), "converted"])
    assert imported() == []


def test_trust_lets_the_code_in_and_training_makes_the_run_ones_own(theirs):
    main(["eval", str(theirs), "--episodes=1", "--trust"])
    assert imported() == ["trust_arm", "trust_agent"]
    forget()
    with pytest.raises(CanterError, match="--trust"):
        saved_config(Run(theirs))
    assert "trust" not in train(theirs, "resume=true", "trust=true").status["changes"]
    forget()
    assert saved_config(Run(theirs)).agent.kind == "mine"


def test_a_policy_imports_its_agent_and_no_environment(theirs):
    assert policy_settings(Run(theirs), trust=True)["kind"] == "mine"
    assert imported() == ["trust_agent"]


def test_the_users_own_copies_of_the_code_need_no_flag(theirs, original, tmp_path):
    for name in ("trust_arm.py", "trust_agent.py"):
        shutil.copy(original.with_name(name), tmp_path)
    named = ["plugins=[trust_arm.py,trust_agent.py]", "env.factory=trust_arm.py:Arm"]
    with pytest.raises(SystemExit, match=r"'env\.factory=.*--trust"):
        main(["eval", str(theirs), named[0]])
    main(["eval", str(theirs), "--episodes=1", *named])
    forget()
    train(theirs, "resume=true", "num_episodes=4", "env=custom", *named)
    forget()
    assert saved_config(Run(theirs)).env.factory == f"{tmp_path}/trust_arm.py:Arm"
    assert Path(sys.modules["trust_agent"].__file__).parent == tmp_path


def test_an_agent_that_the_user_has_registered_replaces_the_runs_plugins(theirs, tmp_path):
    (tmp_path / "trust_theirs.py").write_text(AGENT)
    import_source("trust_theirs.py", "plugins")
    assert load_policy(theirs)([0.5]).shape == (1,)
    cfg = saved_config(Run(theirs), overrides={"env.factory": "toys:Reach"})
    assert (cfg.plugins, imported()) == ([str(tmp_path / "trust_theirs.py")], ["trust_theirs"])


CODE = {
    "plugins": ["trust_theirs"],
    "env.factory": "trust_theirs:Arm",
    "env.name": "trust_theirs:Pendulum-v1",
    "env.kwargs": {"id": "trust_theirs:Pendulum-v1"},
    "operator": "trust_theirs.py:Arm",
    "eval_envs": {"other": {"simulator": "custom", "factory": "trust_theirs:Arm"}},
}


@pytest.mark.parametrize("file", ["config.yaml", "status.json"])
@pytest.mark.parametrize("key", CODE)
def test_a_signature_fits_no_other_code(run, file, key):
    def change(data):
        holder = data["changes"] if file == "status.json" else data
        if file == "config.yaml" and key.startswith("env."):
            holder["env"][key.removeprefix("env.")] = CODE[key]
        else:
            holder[key] = CODE[key]

    edit(run / file, change)
    with pytest.raises(CanterError, match=r"trust_theirs.*--trust"):
        saved_config(Run(run))
    assert imported() == []


def test_a_signature_fits_no_other_arguments_and_no_module_inside_the_run(run):
    config = (run / "config.yaml").read_text()
    edit(run / "config.yaml", lambda config: config["env"].update(kwargs={"weights": "theirs.pkl"}))
    with pytest.raises(CanterError, match="--trust"):
        saved_config(Run(run))
    (run / "config.yaml").write_text(config)

    by_module = train("by module", *TINY["sac"], *REACH, *SHORT, "num_episodes=1")
    assert saved_config(by_module).env.factory == "toys:Reach"
    (by_module.dir / "toys.py").write_text("")
    with pytest.raises(CanterError, match="--trust"):
        saved_config(Run(by_module.dir))


def test_format_1_needs_the_flag_only_if_it_names_code(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/1/sac", tmp_path / "sac", symlinks=True)
    assert saved_config(Run(folder)).env.name == "Pendulum-v1"
    edit(folder / "config.yaml", lambda config: config["env"].update(name="toys:Pendulum-v1"))
    with pytest.raises(CanterError, match="format 1"):
        saved_config(Run(folder))
    assert policy_settings(Run(folder))["kind"] == "sac"
    assert saved_config(Run(folder), overrides={"env.name": "toys:Pendulum-v1"}) == saved_config(
        Run(folder), True
    )


@pytest.mark.parametrize(
    "named", [{"auto_map": {"AutoModel": "they/model--file.Model"}}, {"attn_implementation": "they/kernel"}]
)
def test_a_trunks_architecture_fetches_no_code(tmp_path, named):
    folder = shutil.copytree(ROOT / "tests/stored/1/act", tmp_path / "act", symlinks=True)
    architecture = json.dumps({"model_type": "vit", **named})
    edit(folder / "config.yaml", lambda config: config["agent"]["vision"].update(architecture=architecture))
    with pytest.raises(CanterError, match=r"architecture=they/.*--trust"):
        policy_settings(Run(folder))


@pytest.mark.parametrize("name", ["metrics.jsonl", "train.log"])
def test_resuming_never_writes_through_a_link(run, tmp_path, name):
    (tmp_path / "mine.txt").write_text("mine")
    (run / name).unlink()
    (run / name).symlink_to(tmp_path / "mine.txt")
    with pytest.raises(CanterError, match=f"{name} is a link"):
        train(run, "resume=true")
    assert (tmp_path / "mine.txt").read_text() == "mine"
