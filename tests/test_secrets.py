"""Credentials are stored as references, and come back only for a run that is trusted."""

import dataclasses
import json
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter import CanterError
from canter.cfgs import secrets
from canter.cfgs.registry import AGENTS, ENVS
from canter.cfgs.secrets import hidden, redacted, references, restored, storable
from canter.cfgs.train import TrainConfig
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
