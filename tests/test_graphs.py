"""Compiled and graph-captured updates against plain ones."""

import io
import zipfile
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from support import REACH, SHORT, TINY, assert_same_weights, train
from test_agents import make, windows

from canter import CanterError, load_config
from canter.agents.common.graphs import Graphs
from canter.agents.optim import Adam
from canter.cfgs.resolve import resolve
from canter.training.ranks import Ranks
from canter.training.setup import set_up
from canter.utils.devices import has_compiler, pick_device

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
COMPILED = pytest.param(
    "compile=true", marks=pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")
)
# A GPU's compiled code draws other random numbers, so these settings leave nothing to chance.
NOISELESS = ["agent.num_critics=2", "agent.q_sample_size=2", "agent.actor_update_freq=1"]


def learn(agent):
    # A shift before BatchNorm has no true gradient, and Adam would turn its rounding noise into whole steps.
    for optimiser in (module for module in agent.modules() if isinstance(module, Adam)):
        optimiser.eps = 1e-4
    graphs = Graphs(agent, agent.cfg.compile is True, agent.cfg.captures)
    metrics = [graphs.call(agent.update, windows(agent, update)) for update in range(5)]
    graphs.check()
    return metrics, agent.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        COMPILED,
        pytest.param("device=cuda cuda_graphs=false compile=true", marks=gpu),
        pytest.param("device=cuda cuda_graphs=true", marks=gpu),
        pytest.param("device=cuda cuda_graphs=true compile=true", marks=gpu),
    ],
)
@pytest.mark.parametrize("name", ["iqrl", "sac"])
def test_a_recorded_update_learns_the_same(name, options, caplog, monkeypatch):
    settings = [*NOISELESS, *options.split(), *["agent.horizon=2"] * (name == "iqrl")]
    if "cuda" in options or torch.__version__ < "2.13":  # whose compiler may change the order of the draws
        monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.3))
    else:
        settings.append("agent.num_critics=3")
    expected = learn(make(name, *settings, "compile=false", "cuda_graphs=false"))
    torch.testing.assert_close(learn(make(name, *settings)), expected, rtol=1e-3, atol=2e-5)
    assert "runs as it is" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        COMPILED,
        pytest.param("device=cuda compile=true precision=bf16", marks=gpu),
    ],
)
def test_resume_is_exact_on_the_fast_paths(tmp_path, options):
    settings = [*TINY["sac"], *REACH, *SHORT, "agent.actor_update_freq=1", *options.split()]
    train(tmp_path / "whole", *settings)
    train(tmp_path / "parts", *settings, "num_episodes=4")
    train(tmp_path / "parts", "resume=true", "num_episodes=6")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert "runs as it is" not in (tmp_path / "whole/train.log").read_text()


@pytest.mark.parametrize(
    "options",
    [
        COMPILED,
        pytest.param("device=cuda compile=true cuda_graphs=true", marks=gpu),
    ],
)
def test_a_recorded_policy_follows_its_weights_and_draws_new_noise(options, caplog):
    agent = make("iqrl", *options.split())
    forward = partial(Graphs(agent.policy, True, agent.cfg.captures).call, agent.policy)
    seen = {key: value[:1, 0].to(agent.device) for key, value in windows(agent, 0)["observation"].items()}
    with torch.inference_mode():
        assert not forward(seen, True).equal(forward(seen, True))
        agent.policy.noise.zero_()
        agent.policy.actor.output.bias.add_(0.5)
        torch.testing.assert_close(forward(seen, True), agent.policy(seen))
    assert "runs as it is" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "units", "precision"),
    [
        ("agent=sac-classic compile=true", True, "bf16"),
        ("agent=sac-classic compile=true", False, "fp32"),
        ("agent=sac-classic compile=false", True, "fp32"),
        ("agent=sac-small compile=true", True, "fp32"),
        ("agent=sac compile=false", True, "bf16"),
    ],
)
def test_auto_takes_bf16_where_it_is_faster(monkeypatch, settings, units, precision):
    monkeypatch.setattr("canter.training.setup.has_fast_bf16", lambda device: units)
    cfg = resolve(load_config(*settings.split(), "env=walker-walk", "device=cpu", "run_dir=unused"))
    with ExitStack() as cleanup:
        assert set_up(cfg, Ranks("cpu"), cleanup).agent.cfg.precision == precision


def test_a_machine_with_no_compiler_still_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "/nonexistent/c++")
    settings = [*TINY["sac-classic"], *REACH, *SHORT, "num_episodes=3"]
    train(tmp_path / "asked", *settings, "compile=true")
    assert "cannot be compiled" in (tmp_path / "asked/train.log").read_text()
    assert_same_weights(tmp_path / "asked", train(tmp_path / "plain", *settings, "compile=false").dir)


def test_a_cut_off_library_is_compiled_again(tmp_path, monkeypatch):
    from torch import _inductor as inductor

    from canter.agents.common.compiling import _build

    def package(archive, files):
        with zipfile.ZipFile(archive, "w") as library:
            library.writestr("model.so", bytes(1000))

    built = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(inductor, "aot_compile", lambda *arguments, **options: built.append(1))
    monkeypatch.setattr("torch._inductor.package.package_aoti", package)
    monkeypatch.setattr(inductor, "aoti_load_package", lambda *arguments, **options: mock.Mock())
    graph = torch.fx.symbolic_trace(torch.nn.ReLU())
    for builds in 1, 1:
        _build(graph, [torch.ones(1)], "step")
        assert len(built) == builds
    (library,) = tmp_path.rglob("*.pt2")
    library.write_bytes(library.read_bytes()[:500])
    _build(graph, [torch.ones(1)], "step")
    assert len(built) == 2 and zipfile.ZipFile(io.BytesIO(library.read_bytes())).testzip() is None


def test_a_job_that_was_given_a_gpu_that_torch_cannot_use_stops(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device("cuda") == "cpu"
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    assert pick_device("cpu") == "cpu"
    with pytest.raises(CanterError, match="This job was given a GPU"):
        pick_device("cuda")
