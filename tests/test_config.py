import dataclasses
import gc
import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import hydra
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REACH, ROOT, SHORT, TINY, start, train

import canter
from canter import CanterError, load_config
from canter.cfgs.help import help_text
from canter.cfgs.registry import AGENTS
from canter.cfgs.resolve import from_dict, resolve
from canter.cli import main
from canter.runs.resume import saved_config


def test_defaults_are_iqrl_on_dog_run():
    cfg = resolve(load_config())
    assert (cfg.agent.name, cfg.env_name, cfg.task_name) == ("iqrl", "dog", "run")
    assert (cfg.agent.nstep, cfg.agent.latent_width, cfg.agent.exploration_noise_num_steps) == (3, 2048, 500)
    assert (cfg.action_repeat, cfg.max_episode_steps, cfg.num_episodes) == (2, 1000, 3000)


def test_task_settings_belong_to_one_agent_and_yield_to_the_command_line():
    assert load_config("agent=sac", "env=dog-run").agent.nstep == 1
    assert load_config("env=walker-walk").agent.latent_dim == 512
    assert load_config("env=dog-run", "agent.nstep=1").agent.nstep == 1
    assert load_config("env=finger-turn_easy").agent.exploration_noise_num_steps == 150


def test_sac_small_has_settings_of_its_own_for_the_dog():
    dog, walker = (
        resolve(load_config("agent=sac-small", f"env={env}")).agent for env in ("dog-run", "walker-walk")
    )
    assert (dog.num_critics, dog.nstep, walker.num_critics, walker.nstep) == (2, 3, 1, 1)


def test_typed_episodes_win_over_a_recipes_steps():
    cfg = load_config("recipe=hil-pick", "num_episodes=5")
    assert (cfg.num_steps, cfg.eval_every_steps is None) == (None, False)


def test_top_level_keys_reach_the_agent_and_the_env():
    cfg = resolve(
        load_config("compile=true", "action_repeat=4", "env.max_episode_steps=8", "agent.device=cpu")
    )
    assert (cfg.agent.compile, cfg.env.action_repeat, cfg.max_episode_steps, cfg.device) == (
        True,
        4,
        8,
        "cpu",
    )
    assert resolve(load_config("env_name=cup", "task_name=catch")).env.domain == "ball_in_cup"
    assert resolve(cfg) == cfg


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent=sacc", "Unknown agent 'sacc'. Did you mean 'sac'?"),
        ("agent=SAC", "Did you mean 'sac'?"),
        ("env=dog-rum", "Did you mean 'dog-run'?"),
        ("recipe=deno", "Did you mean 'demo'?"),
        ("num_epsiodes=3", "Did you mean 'num_episodes'?"),
        ("agent.batchsize=3", "Unknown key 'agent.batchsize'. Did you mean 'agent.batch_size'?"),
        ("batch_size=3", "Did you mean 'agent.batch_size'?"),
        ("+agent.horizen=3", "Did you mean 'agent.horizon'?"),
        ("agent=sac agent.latent_dim=3", "Unknown key 'agent.latent_dim'"),
        ("task_name=rum", "Did you mean 'run'?"),
        ("agent.lr=fast", "Impossible value for agent.lr"),
        ("agent.lr=-1", "agent.lr=-1.0 is impossible: it must be above 0"),
        ("agent.lr=nan", "agent.lr=nan is impossible"),
        ("agent.gamma=1.5", "agent.gamma=1.5 is impossible: it must be at most 1"),
        ("agent.mlp_dims=[8,0]", "agent.mlp_dims=[8, 0] is impossible"),
        ("agent.q_sample_size=6", "more than agent.num_critics=5"),
        ("precision=fp16", "Unknown precision 'fp16'"),
        ("compile=maybe", "Unknown compile 'maybe'"),
        ("device=tpu", "Unknown device 'tpu'"),
        ("device=true", "Unknown device 'True'"),
        ("run_name=${HOME}", "For a shell variable, write $NAME"),
        ("offline_steps=5", "needs a dataset"),
        ("env=none", "has no experience"),
        ("env=CartPole-v1", "Discrete(2)"),
        ("env=Pendulun-v1", "Did you mean 'Pendulum-v1'?"),
        ("env=metaworld-raech", "Did you mean 'reach'?"),
        ("env=Pendulum-v1 agent.obs_types=[stat]", "Did you mean 'state'?"),
        ("env=Pendulum-v1 env.kwargs.g=3", "+env.kwargs.g="),
        ("env=custom env.factory=toys:Reach", "Set env.max_episode_steps"),
        ("env=custom env.factory=toys:Raech", "Did you mean 'Reach'?"),
        ("env=Pendulum-v1 buffer_size=99000000000 num_steps=90000000000", "3780.0 GB"),
        ("env=Pendulum-v1 checkpoint=nowhere", "nowhere does not exist"),
    ],
)
def test_bad_settings_get_one_message_before_any_work(tmp_path, overrides, message):
    with pytest.raises(CanterError) as error:
        train(tmp_path / "run", *overrides.split())
    assert message in str(error.value)
    assert not (tmp_path / "run").exists()


def test_a_huge_buffer_size_is_fine_when_the_budget_is_small(tmp_path):
    assert (
        train(tmp_path, *TINY["sac"], *REACH, *SHORT, "buffer_size=99000000000").status["state"] == "finished"
    )


def test_the_command_line_prints_one_line_and_fails(tmp_path):
    process = start("train", "agent.batchsize=3", cwd=tmp_path)
    assert (
        process.communicate()[0] == "error: Unknown key 'agent.batchsize'. Did you mean 'agent.batch_size'?\n"
    )
    assert process.returncode == 1
    assert not list(tmp_path.iterdir())


def test_help_names_every_agent_and_does_not_load_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "train.py", "--help"], capture_output=True, text=True
    )
    assert "num_episodes=3000" in result.stdout
    assert all(
        name in result.stdout for name, config in AGENTS.items() if config.__module__.startswith("canter")
    )
    assert " torch\n" not in result.stderr
    assert "agent.critic_dims=[128,128,128]" in help_text(["agent=sac-small"])


@settings(max_examples=25)
@given(st.text("\\${}ab:.'\" \n", max_size=12))
def test_a_users_text_survives_saving_and_is_never_interpolated(text):
    cfg = dataclasses.replace(DEFAULTS, wandb_notes=text + "${oc.env:HOME}")
    assert from_dict(json.loads(json.dumps(dataclasses.asdict(cfg)))) == cfg


DEFAULTS = resolve(load_config())


def test_a_notebook_can_train_twice_and_finds_everything_as_it_was(tmp_path, monkeypatch):
    import logging
    import signal

    import torch

    from train import train as entry_point

    def surroundings():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return (
            Path.cwd(),
            dict(os.environ),
            handlers,
            torch.get_num_threads(),
            logging.getLogger("canter").handlers,
        )

    monkeypatch.chdir(tmp_path)
    with hydra.initialize_config_module("canter.cfgs", version_base="1.3"):
        cfg = hydra.compose("train", [*TINY["iqrl"], *REACH, *SHORT, "threads=2", "num_episodes=3"])
        canter.train(
            load_config(*TINY["iqrl"], *REACH, *SHORT, "num_episodes=3")
        )  # libraries set variables on import
        before, copy = surroundings(), cfg.copy()
        first, second = entry_point(cfg), entry_point(cfg)
        assert hydra.compose("train").seed == 42
    assert (surroundings(), cfg) == (before, copy)
    assert first.dir != second.dir
    assert first.dir.is_relative_to(tmp_path / "output")
    assert first.metrics["eval/episodic_return"].equals(second.metrics["eval/episodic_return"])
    assert first.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["mon café", "日本語/1", "a=b", "it's", "run (2)", "50%!", "a;b&c#d"])
def test_a_path_needs_no_inner_quotes(text):
    assert load_config(f"run_dir={text}").run_dir == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run_dir=é,è", "inner quotes"),
        ("agent.mlp_dims=[1,2", "Close its brackets"),
        ("agent sac", "is not a setting"),
        ("+dataset.mix.lab.path=x", r"\+dataset.mix=\{NAME"),
    ],
)
def test_an_override_that_cannot_be_read_says_how_to_write_it(override, message):
    with pytest.raises(CanterError, match=message):
        load_config(override)


def test_an_imitator_has_a_budget_unless_one_is_typed():
    settings = ["agent=act", "env=none", "dataset.path=somewhere"]
    assert resolve(load_config(*settings)).offline_steps == 100_000
    assert resolve(load_config(*settings, "offline_steps=7")).offline_steps == 7
    with pytest.raises(CanterError, match="nothing to do"):
        resolve(load_config(*settings, "offline_steps=0"))


RECIPE = "# @package _global_\ndefaults:\n  - override /agent: sac\nagent:\n  lr: 2e-3  # déjà vu\n"
ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\ufeff" + RECIPE.replace("\n", " \r\n\r\n"), None),
        ("---\n" + RECIPE, None),
        ("\ufeff# mine\n---\n" + RECIPE, None),
        (RECIPE + ALIASES, "too large for a config"),
        ("seed: 1\n", "first line must be"),
        (RECIPE.replace("  lr", "\tlr"), "not valid YAML"),
    ],
)
def test_a_recipe_as_people_save_it(tmp_path, capsys, text, problem):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_bytes(text.encode())
    with pytest.raises(SystemExit, match=problem) if problem else nullcontext():
        main(["train", "--config-dir", str(tmp_path), "recipe=mine", "--cfg", "job"])
        assert "  lr: 0.002\n" in capsys.readouterr().out


def test_a_search_path_takes_such_a_recipe_too(tmp_path):
    (tmp_path / "é, 1/recipe").mkdir(parents=True)
    (tmp_path / "é, 1/recipe/mine.yaml").write_text(RECIPE, "utf-8-sig")
    assert load_config(f"hydra.searchpath=['file://{tmp_path}/é, 1']", "recipe=mine").agent.lr == 0.002
    with pytest.raises(SystemExit, match="nowhere, which is not a folder"):
        main(["train", f"--config-dir={tmp_path}/nowhere"])


def test_the_command_leaves_a_notebooks_process_as_it_was(tmp_path):
    def surroundings():
        return list(sys.argv), os.environ.get("HYDRA_FULL_ERROR"), gc.get_threshold(), gc.get_freeze_count()

    before = surroundings()
    main(["train", *TINY["sac"], *REACH, *SHORT, "num_episodes=1", f"run_dir={tmp_path}"])
    assert surroundings() == before


@pytest.mark.parametrize(
    "text",
    [
        ALIASES,
        "m0: &m0 {a: 1}\n" + "".join(f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}]}}\n" for n in range(25)),
        "d0: &d0 []\n" + "".join(f"d{n + 1}: &d{n + 1} [*d{n}]\n" for n in range(300)),
        "loop: &loop [*loop]\n",
        f"deep: {'[' * 900}{']' * 900}\n",
        f"long: &long {'x' * 10**6}\nmany: [{'*long, ' * 5000}]\n",
    ],
    ids=["aliases", "merges", "chain", "loop", "deep", "long"],
)
def test_a_runs_config_that_would_fill_the_memory_is_refused(tmp_path, text):
    (tmp_path / "config.yaml").write_text((ROOT / "tests/stored/1/sac/config.yaml").read_text() + text)
    with pytest.raises(CanterError, match="may have 100,000 values, 32 levels and 4 MB"):
        saved_config(canter.Run(tmp_path))


@settings(max_examples=20)
@given(st.recursive(st.text(max_size=3), lambda inner: st.lists(inner, max_size=3), max_leaves=10))
def test_a_few_aliases_are_fine(tmp_path_factory, value):
    folder = tmp_path_factory.getbasetemp() / "aliases"
    folder.mkdir(exist_ok=True)
    data = {"agent": {"a": value}, "env": {"a": value, "b": [value, value]}}
    (folder / "config.yaml").write_text(yaml.safe_dump({"format_version": 2, **data}))
    assert canter.Run(folder).config == data


def test_a_runs_config_as_an_editor_saves_it(tmp_path):
    file = shutil.copytree(ROOT / "tests/stored/1/sac", tmp_path / "run", symlinks=True) / "config.yaml"
    text = "\ufeff---\r\n" + file.read_text().replace("\n", "\r\n")
    file.write_bytes(text.replace("lr: 0.001", "lr: 2e-3").encode())
    assert saved_config(canter.Run(file.parent)).agent.lr == 0.002
    file.write_bytes(text.replace("lr: 0.001", "lr: -1").encode())
    with pytest.raises(CanterError, match=r"agent\.lr=-1\.0 is impossible"):
        saved_config(canter.Run(file.parent))
