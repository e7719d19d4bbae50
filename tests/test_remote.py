"""What the learner's server refuses, and who may talk to it."""

import hashlib
import json
import pickle
import shutil
import stat
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from remote_support import A, Rig

from canter import CanterError
from canter.remote import link as link_module
from canter.remote import pieces
from canter.remote.access import Access, learner_identity, split_address
from canter.remote.link import Absent, Link
from canter.remote.protocol import MAX_MESSAGE_BYTES, grpc, messages
from canter.remote.settings import Robot


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with closing(Rig(tmp_path_factory.mktemp("learner"))) as rig:
        yield rig


@pytest.fixture
def unharmed(rig):
    """Afterwards the buffer and the inbox are as they were, and the learner still takes good steps."""
    before, files = rig.stored(), sorted((rig.dir / "inbox").iterdir())
    yield
    assert (rig.stored(), sorted((rig.dir / "inbox").iterdir())) == (before, files)
    rig.push(A, len(before) + 1)
    assert rig.stored() == [*before, [0, 1, 2, 3, 4, 5]]


def altered(piece, version="1", header=None, **tensors):
    metadata = json.loads(piece[8 : 8 + int.from_bytes(piece[:8], "little")])["__metadata__"]
    text = json.dumps(json.loads(metadata["header"]) | (header or {}))
    changed = {
        key: value for key, value in (safetensors.numpy.load(piece) | tensors).items() if value is not None
    }
    return safetensors.numpy.save(changed, {"format_version": version, "header": text})


STATE = "observation.state"
FAULTS = {
    "pickle": (lambda piece: pickle.dumps({"reward": [1.0]}), "not safetensors"),
    "cut in the header": (lambda piece: piece[:40], "cut off"),
    "cut in the tensors": (lambda piece: piece[:-3], "cut off"),
    "oversized": (lambda piece: piece + bytes(MAX_MESSAGE_BYTES), "larger than max"),
    "shape": (lambda piece: altered(piece, **{STATE: np.zeros((6, 2), "f4")}), r"shape float32\[6, 2\], not"),
    "dtype": (lambda piece: altered(piece, reward=np.ones(5)), "reward has the shape float64"),
    "missing key": (lambda piece: altered(piece, reward=None), "the keys"),
    "extra key": (lambda piece: altered(piece, extra=np.ones(1)), "the keys .*extra"),
    "version": (lambda piece: altered(piece, version="2"), "format version '2'"),
    "NaN": (lambda piece: altered(piece, **{STATE: np.full((6, 1), np.nan, "f4")}), "state holds NaN"),
    "infinity": (lambda piece: altered(piece, reward=np.full(5, np.inf, "f4")), "reward holds NaN or inf"),
    "NaN return": (lambda piece: altered(piece, header={"episodic_return": np.nan}), "episodic_return"),
    "wild action": (lambda piece: altered(piece, action=np.full((5, 1), 7, "f4")), "outside the bounds"),
    "negative steps": (lambda piece: altered(piece, env_steps=np.full(5, -1, "i4")), "env_steps"),
    "path as name": (
        lambda piece: altered(piece, header={"actor": "../../elsewhere!"}),
        "actor is impossible",
    ),
    "text as count": (lambda piece: altered(piece, header={"number": "1"}), "number is impossible"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_message_is_refused_with_its_reason(rig, unharmed, fault):
    spoil, reason = FAULTS[fault]
    with pytest.raises(CanterError, match=reason):
        rig.link.call("Push", messages.Steps(actor=A, piece=spoil(rig.piece(number=10**6))))


def test_a_message_that_is_not_of_the_proto_is_refused(rig, unharmed):
    whole = messages.Steps(actor=A, piece=rig.piece(number=10**6)).SerializeToString()
    with closing(Link(rig.dir / "actor.token")) as link:
        for data in (whole[:-10], pickle.dumps({"reward": [1.0]})):
            with pytest.raises(CanterError, match=r"cut off, or not one of learner.proto"):
                link.call("Push", mock.Mock(SerializeToString=data.__bytes__))


@pytest.mark.parametrize("token", ["", "wrong"])
def test_every_call_needs_the_token(rig, unharmed, token, caplog):
    calls = {
        "Join": messages.Offer(),
        "Push": messages.Steps(actor=A, piece=rig.piece(number=10**6)),
        "Pull": messages.WeightsRequest(),
    }
    with closing(Link(rig.dir / "actor.token")) as link:
        link.access.token = token
        for method, request in calls.items():
            with pytest.raises(CanterError, match="token is wrong"):
                link.call(method, request)
    assert rig.link.access.token not in caplog.text


def test_another_protocol_version_is_refused(rig, unharmed, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(CanterError, match="protocol version is '0'"):
        patch.setattr(link_module, "PROTOCOL", "0")
        rig.push(A, 10**6)


def test_there_is_no_way_in_without_tls(rig, unharmed):
    metadata = ("authorization", f"Bearer {rig.link.access.token}"), ("canter-protocol", "1")
    with (
        grpc.insecure_channel(rig.server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        channel.unary_unary("/canter.Learner/Join")(b"", 30, metadata)
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


def test_an_actor_gives_its_token_to_its_own_learner_only(rig, tmp_path):
    with (
        closing(Rig(tmp_path)) as other,
        closing(Link(rig.dir / "actor.token", other.server.address)) as link,
    ):
        with pytest.raises(CanterError, match=r"is not the learner of this actor.token"):
            link.call("Join", messages.Offer())
        assert other.server.refusals == 0  # the call never arrived
        assert other.link.access.token != rig.link.access.token


def test_the_default_is_loopback_and_the_secrets_are_private(rig):
    assert rig.server.address.startswith("127.0.0.1:")
    private = rig.link.access.token_file.parent
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in private.iterdir()} == {
        "actor.token": 0o600,
        "learner.key": 0o600,
    }
    assert str(private / "actor.token") in rig.server.invitation
    assert len(rig.link.access.token) > 40
    assert rig.link.access.token not in repr(rig.link.access) + rig.server.invitation


def test_a_copy_of_the_run_folder_gives_no_access(rig, tmp_path, monkeypatch):
    access, key = learner_identity(rig.dir)
    copy = shutil.copytree(rig.dir, tmp_path / "copy")
    files = b"".join(path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert access.token.encode() not in files and b"PRIVATE KEY" not in files
    assert learner_identity(copy) == (rig.link.access, key)  # so actors outlive a restart, and a move

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "someone else"))
    with pytest.raises(CanterError, match="holds no token"):
        Access.read(copy / "actor.token")
    theirs, their_key = learner_identity(copy)
    assert theirs.token != access.token and their_key != key


def test_a_learner_of_format_1_replaces_its_token_and_keeps_its_spools(tmp_path):
    old = {"format_version": 1, "token": "shared", "certificate": "old", "address": "127.0.0.1:1"}
    (tmp_path / "actor.token").write_text(json.dumps(old))
    (tmp_path / "learner.key").write_text("shared")
    access, key = learner_identity(tmp_path)
    access.write(tmp_path, key)
    assert access.token != "shared" and access.run == hashlib.sha256(b"old").hexdigest()[:12]
    assert [path.name for path in tmp_path.iterdir()] == ["actor.token"]
    assert learner_identity(tmp_path) == (access, key)


def test_a_token_file_is_read_as_people_save_it_but_only_if_private(rig, tmp_path):
    copy = tmp_path / "copy"
    shutil.copy(rig.link.access.token_file, copy)
    copy.write_bytes(b"\xef\xbb\xbf" + copy.read_bytes().replace(b"\n", b"\r\n"))
    assert Access.read(copy) == rig.link.access
    copy.chmod(0o644)
    with pytest.raises(CanterError, match="chmod 600"):
        Access.read(copy)
    copy.write_text("[]")
    with pytest.raises(CanterError, match="not a token file"):
        Access.read(copy)


def test_a_taken_port_is_an_error_before_the_run_begins(rig, tmp_path):
    with pytest.raises(CanterError, match="port is taken"):
        Rig(tmp_path / "run", f"learner.listen={rig.server.address}")
    assert not (tmp_path / "run").exists()


def test_a_full_inbox_takes_nothing_until_there_is_room(tmp_path):
    with closing(Rig(tmp_path, "learner.inbox_mb=0.0001")) as rig:
        rig.push(A, 1, episode=1)
        with pytest.raises(Absent, match="inbox is full"):
            rig.push(A, 2, episode=2)
        assert len(rig.stored()) == 1
        rig.push(A, 2, episode=2)
        assert [episode[0] for episode in rig.stored()] == [100, 200]


def test_addresses():
    assert split_address("50051", "x") == split_address(":50051", "x") == ("127.0.0.1", 50051)
    assert split_address("[::1]:7", "x") == ("[::1]", 7)
    for address in ("host", "host:70000", "http://host:1", "unix:1", "::1:7", ""):
        with pytest.raises(CanterError, match="not HOST:PORT"):
            split_address(address, "x")


@given(st.data())
def test_a_damaged_piece_is_refused_or_else_decodes_to_finite_steps(rig, data):
    piece, spec = bytearray(rig.piece()), rig.parts.agent.spec
    for _ in range(data.draw(st.integers(1, 3))):
        piece[data.draw(st.integers(0, len(piece) - 1))] = data.draw(st.sampled_from(b'0159-."[\xff\x7f\x00'))
    try:
        header = pieces.check(bytes(piece), spec, 1)
    except pieces.Refused:
        return
    steps, _ = pieces.decode(bytes(piece), spec, 0, True)
    assert len(steps) == header.steps == 5
    assert steps.isfinite().all()


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(["observations", "action_low", "stats", "fps", "instructions"]), JSON)
def test_a_damaged_robot_is_refused_or_else_usable(rig, key, value):
    data = json.loads(Robot(rig.parts.agent.spec, 5).dump())
    data["spec"][key] = value
    try:
        spec = Robot.parse(json.dumps(data), ["state"]).task_spec
    except pieces.Refused:
        return
    assert (spec.observations, spec.stats, spec.instructions) == (rig.parts.agent.spec.observations, {}, [])
    assert -1e39 < spec.action_low[0] <= spec.action_high[0]
    assert spec.fps is None or 0 < spec.fps < np.inf
