"""Credentials are stored as references, and come back only for a run that is trusted."""

import dataclasses
import json
import stat
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_runs import make_run
from support import SHORT, TINY, train
from toys import Reach

from canter import CanterError, Run
from canter.cfgs import secrets
from canter.cfgs.registry import AGENTS, ENVS
from canter.cfgs.secrets import hidden, redacted, references, restored, storable
from canter.cfgs.train import TrainConfig
from canter.cli import main
from canter.reports import load_results
from canter.runs.resume import saved_config
from canter.utils.private import private_folder

SECRET = "c0rrect-h0rse-battery"


@pytest.fixture(autouse=True)
def nothing_seen(monkeypatch):
    monkeypatch.setattr(secrets, "_seen", {})


def with_kwargs(**kwargs):
    return {"env": {"kwargs": kwargs}}


@pytest.mark.parametrize(
    ("variable", "key", "text"),
    [
        ("MY_TOKEN", "token", "{}"),
        ("MY_TOKEN", "login", "{}"),
        ("LAB", "apiKey", "{}"),
        ("LAB", "key", "{}"),
        ("LAB", "Authorization", "Bearer {}"),
        ("LAB", "camera", "rtsp://admin:{}@camera/1"),
        ("LAB", "url", "https://lab/arm?id=3&access_token={}&x=1"),
        ("OPENAI_API_KEY", "arguments", "--with {} --fast"),
    ],
)
def test_a_credential_from_a_variable_is_stored_as_that_variable(monkeypatch, variable, key, text):
    monkeypatch.setenv(variable, SECRET)
    stored = storable(with_kwargs(**{key: text.format(SECRET)}))
    assert references(stored) == {f"env.kwargs.{key}": text.format(f"${{oc.env:{variable}}}")}
    assert storable(stored) == stored
    assert redacted(f"refused '{SECRET}'") == f"refused '${{oc.env:{variable}}}'"
    monkeypatch.setenv(variable, "renewed")
    assert restored(stored) == with_kwargs(**{key: text.format("renewed")})
    monkeypatch.delenv(variable)
    with pytest.raises(CanterError, match=f"env.kwargs.{key} is a credential.*variable {variable}"):
        restored(stored)


@pytest.mark.parametrize(
    ("secret", "kwargs"),
    [
        ("hunter2", {"password": "hunter2"}),
        ("83920174", {"robot": {"desk_password": 83920174}}),
        ("hunter2", {"auth": ["me", "hunter2"]}),
        ("hunter2", {"headers": {"X-Api-Key": "hunter2"}}),
        ("hun@ter2", {"cameras": ["rtsp://admin:hun@ter2@camera/1"]}),
        ("hunter2", {"database": "host=lab;Password=hunter2;port=1"}),
        ("hunter2", {"url": "https://lab/scene.xml?X-Amz-Signature=hunter2"}),
        ("Ab1" * 12, {"hub": "hf_" + "Ab1" * 12}),
    ],
)
def test_a_typed_credential_stays_in_the_users_private_folder(tmp_path, monkeypatch, secret, kwargs):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "mine"))
    data = with_kwargs(**kwargs)
    assert secret not in json.dumps(hidden(data)) and not private_folder().exists()
    stored = storable(data)
    assert secret not in json.dumps(stored)
    assert restored(stored) == data
    assert {stat.S_IMODE(path.stat().st_mode) for path in private_folder().rglob("*")} == {0o700, 0o600}
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "theirs"))
    with pytest.raises(CanterError, match=r"Set the environment variable CANTER_\w+_SECRET"):
        restored(stored)


def test_a_credential_is_redacted_as_an_error_quotes_it():
    reference = storable(with_kwargs(password="back\\slash"))["env"]["kwargs"]["password"]
    assert redacted(repr(ValueError("back\\slash"))) == f"ValueError('{reference}')"


def test_other_settings_are_stored_as_they_are(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "robosuite")
    monkeypatch.setenv("SCENE", "kitchen-with-a-table")
    innocent = {
        **with_kwargs(scene="kitchen-with-a-table", pad_token="<pad>", max_tokens=5, key="observation"),
        "agent": {"credentials": "secrets.yaml", "token": "", "url": "ssh://git@lab:22/a?b=c", "auth": True},
        "dataset": {"mix": {"secret": {"path": "/data/robosuite/lift"}}},
        "wandb_notes": "${oc.env:HOME}",
    }
    assert storable(innocent) == restored(innocent) == innocent
    for config in (TrainConfig(agent(), env()) for agent in AGENTS.values() for env in ENVS.values()):
        assert storable(config) == json.loads(json.dumps(dataclasses.asdict(config)))


@given(
    st.lists(
        st.sampled_from(["://", ":", "@", "token=", "&", "a", "b1", " ", "\\", "$", "{", "/", "Bearer "])
    ).map("".join),
    st.sampled_from(["token", "url"]),
)
def test_any_text_is_restored_as_it_was(text, key):
    assert restored(storable(with_kwargs(**{key: text}))) == with_kwargs(**{key: text})


class Guarded(Reach):
    """Breaks, and says what it was given, unless the token is the right one."""

    def __init__(self, token, camera):
        super().__init__()
        self.given = token, camera

    def step(self, action):
        if self.given != (SECRET, "rtsp://me:typed-by-hand@camera"):
            raise RuntimeError(f"refused {self.given}")
        return super().step(action)


def test_no_file_of_a_run_holds_a_credential(tmp_path, monkeypatch):
    folder, settings = (
        tmp_path / "run",
        [
            *(*TINY["sac"], *SHORT, "num_episodes=3", "max_episode_steps=5", "use_wandb=true"),
            *("env=custom", "env.factory=test_secrets:Guarded", "+env.kwargs.token=${oc.env:MY_TOKEN}"),
            "+env.kwargs.camera='rtsp://me:typed-by-hand@camera'",
        ],
    )

    def leaks():
        files = [path for path in folder.rglob("*") if path.is_file()]
        words = (b"has-expired", b"typed-by-hand", SECRET.encode())
        return [path.name for path in files if any(word in path.read_bytes() for word in words)]

    monkeypatch.setattr(sys, "argv", ["train.py", *settings])
    monkeypatch.setenv("MY_TOKEN", "has-expired")
    with pytest.raises(RuntimeError, match="has-expired"):
        train(folder, *settings)
    assert Run(folder).config["env"]["kwargs"]["token"] == "${oc.env:MY_TOKEN}"
    assert "refused ('${oc.env:MY_TOKEN}'" in Run(folder).status["error"]
    assert list(folder.glob("wandb/offline-run-*/*.wandb")) and not leaks()

    monkeypatch.setenv("MY_TOKEN", SECRET)
    assert (
        train(folder, "resume=true", "use_wandb=false", f"wandb_notes={SECRET}").status["state"] == "finished"
    )
    main(["eval", str(folder), "--episodes=1"])
    assert not leaks()

    # For someone else, the run reads no variable until it is trusted.
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "someone else"))
    named = ["env.factory=test_secrets:Guarded", "env.kwargs.camera='rtsp://me:typed-by-hand@camera'"]
    with pytest.raises(SystemExit, match=r"env.kwargs.token=\$\{oc.env:MY_TOKEN.*--trust"):
        main(["eval", str(folder), "--episodes=1", *named])
    main(["eval", str(folder), "--episodes=1", "--trust", *named])
    with pytest.raises(CanterError, match=r"env.kwargs.camera is a credential"):
        saved_config(Run(folder), trust=True)


def test_a_report_hides_the_credentials_of_format_1_and_pools_their_seeds(tmp_path):
    for seed, gravity in enumerate([9, 9, 10]):
        kwargs = (
            f"+env.kwargs={{token:{SECRET}{seed},g:{gravity},url:'rtsp://me:{SECRET}{seed}@camera{gravity}'}}"
        )
        make_run(tmp_path / str(seed), [1.0], "env=Pendulum-v1", kwargs, seed=seed)
    results = load_results(tmp_path)
    assert sorted(results.scores["seeds"]) == [1, 2]
    assert set(results.runs["env.kwargs.url"]) == {"rtsp://me:***@camera9", "rtsp://me:***@camera10"}
    assert SECRET not in results.runs.to_csv() + results.scores.to_csv()
