"""Every option of the built-in agents gives the value that an independent computation gives."""

import json
import shutil
from collections import defaultdict
from dataclasses import asdict, replace
from types import SimpleNamespace

import imitation_toys as toys
import numpy as np
import plain_agents as plain
import pytest
import torch
from imitation_support import column, imitate, made
from steps import step
from support import ROOT
from test_agents import SPEC, plain_mlp, windows
from torch.nn import functional as F

from canter import CanterError
from canter.agents.act import ACTConfig
from canter.agents.base import observation_at
from canter.agents.diffusion import DiffusionConfig
from canter.agents.iqrl import IQRLConfig
from canter.agents.networks.pretrained import fetch_pretrained
from canter.agents.networks.vision import Vision, VisionConfig
from canter.agents.sac import SACConfig
from canter.utils.options import walk
from canter.utils.spec import Feature, Spec

RL, IMITATORS = (SACConfig, IQRLConfig), (DiffusionConfig, ACTConfig)
CHECKED = defaultdict(set)
ELSEWHERE = {  # options, and the test that checks them
    "batch_size logging_freq": "test_the_loop_takes_an_agents_batch_size_and_logging_frequency",
    "kind name": "test_defaults_are_iqrl_on_dog_run",
    "device verbose": "test_top_level_keys_reach_the_agent_and_the_env",
    "precision": "test_bf16_losses_are_close_to_float32s",
    "compile": "test_a_recorded_update_learns_the_same",
    "cuda_graphs": "test_cuda_graphs_and_resuming_change_nothing",
    "recency": "test_recent_steps_are_drawn_as_often_as_recency_says",
    "utd_ratio update_every": "test_updates_and_evaluations_follow_the_schedule",
    "relative_to": "test_relative_actions_follow_the_state_except_where_they_stay_absolute",
    "object_pose mirror": "test_in_the_objects_frame_a_moved_turned_or_mirrored_scene_is_the_same",
    "accumulate": "test_accumulation_gives_the_whole_batchs_gradient",
    "ensemble_decay": "test_temporal_ensembling_weighs_the_oldest_prediction_most_and_forgets_at_a_reset",
    "vision.frozen": "test_a_pretrained_trunk_is_frozen_or_tuned_and_then_needs_no_source",
    "vision.pretrained": "test_a_vision_transformer_gives_a_map_and_an_architecture_alone_has_no_batch_norm",
}

STATS = {"mean": [0.0] * 2, "std": [1.0] * 2, "min": [-1.0] * 2, "max": [1.0] * 2}
IMAGE = Feature((16, 20, 3), "uint8")
STATE = Spec({"state": Feature((2,))}, [-1.0] * 2, [1.0] * 2, {"state": STATS, "action": STATS})
CAMERA = replace(STATE, observations={"state": Feature((2,)), "pixels": IMAGE})
HIDDEN = replace(SPEC, observations={"state": Feature((3,)), "hidden": Feature((2,))})


def checks(configs, *cases, also=""):
    """Runs a test with each config and each case's settings, and counts the options that differ from their default.

    `also` names those that the test sets itself.
    """
    chosen = [config(**case) for config in configs for case in cases or [{}]]
    for cfg in chosen:
        defaults = {key: getattr(owner, field.name) for key, owner, field in walk(type(cfg)())}
        CHECKED[type(cfg)] |= {
            key for key, owner, field in walk(cfg) if getattr(owner, field.name) != defaults[key]
        }
        CHECKED[type(cfg)] |= set(also.split())
    return pytest.mark.parametrize("cfg", chosen, ids=lambda cfg: type(cfg).__name__)


@pytest.mark.parametrize("config", [*RL, *IMITATORS])
def test_every_option_has_a_check(config):
    tests = "".join(file.read_text() for file in (ROOT / "tests").glob("test_*.py"))
    assert [name for name in ELSEWHERE.values() if f"def {name}(" not in tests] == []
    assert {key for key, _, _ in walk(config())} - CHECKED[config] - set(" ".join(ELSEWHERE).split()) == set()


def build(cfg, spec):
    torch.manual_seed(0)
    cfg.check()
    return cfg.build(spec.select(cfg.all_obs_types) if cfg.needs_rewards else spec)


def shaken(agent):
    """So that no layer is zero."""
    for weight in agent.policy.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return agent


def batch_for(agent, rows=4):
    batch = toys.toy_batch(agent, rows)
    for key, feature in agent.spec.observations.items():
        if feature.is_image:
            batch["observation", key] = (256 * batch["observation", key]).byte()
    batch["valid"][0, -2:] = False
    return batch


def outputs(network):
    """The width of each linear layer, in order."""
    return [
        weight.shape[0 if isinstance(layer, torch.nn.Linear) else -1]
        for layer in network.modules()
        if (weight := getattr(layer, "weight", None)) is not None and weight.dim() > 1
    ]


def assert_learns_like(reference, cfg, target_critics):
    ours, theirs = build(cfg, HIDDEN), build(cfg, HIDDEN)
    seen = {"state": 1 + 2 * torch.randn(9, 3), "hidden": torch.randn(9, 2) / 2 - 1}
    for t in range(9):
        ours.observe_batch(step({key: rows[t].numpy() for key, rows in seen.items()}, [0, 0], 2, {}), 0)
    batches = [windows(ours, update) for update in range(6)]
    torch.manual_seed(1)
    for batch in batches:
        ours.update(batch)
    torch.manual_seed(1)
    targets = reference(SimpleNamespace(**asdict(cfg)), theirs, batches, seen)
    learnt = [{k: w for k, w in agent.named_parameters() if w.requires_grad} for agent in (ours, theirs)]
    torch.testing.assert_close(*learnt, atol=1e-4, rtol=0)
    torch.testing.assert_close(target_critics(ours).state_dict(), targets.state_dict(), atol=1e-4, rtol=0)
    assert list(ours.policy.input_spec.observations) == ["state"]
    return ours


SHARED = {
    "gamma": 0.8,
    "nstep": 2,
    "lr": 0.01,
    "tau": 0.3,
    "num_critics": 4,
    "q_sample_size": 3,
    "batch_size": 12,
}
ASYMMETRIC = {"critic_obs_types": ["hidden"], "normalize_observations": True, "frame_stack": 2}
SAC = SHARED | {"critic_dims": [8, 6], "actor_dims": [7], "actor_update_freq": 2, "init_temperature": 0.3}
SAC |= {"lr_end_factor": 0.4, "lr_decay_updates": 4, "log_std_min": -3.0}


@checks(
    [SACConfig],
    SAC | {"norm": "ln", "activation": "silu", "num_atoms": 11, "actor_q": "mean", "target_entropy": 0.4},
    SAC | ASYMMETRIC | {"norm": "none", "num_atoms": 1, "project_weights": False, "entropy_backup": False},
    SAC | ASYMMETRIC | {"norm": "ln", "activation": "mish", "gripper_choices": 3, "gripper_penalty": 0.7},
    SAC | {"norm": "ln", "num_atoms": 1, "gripper_choices": 2},
)
def test_sac_learns_as_the_papers_say(cfg):
    agent = assert_learns_like(plain.sac, cfg, lambda agent: agent.targets.copy["q"])
    assert outputs(agent.critics) == [8, 6, cfg.num_atoms]
    assert outputs(agent.policy.actor) == [7, 2 if cfg.gripper_choices else 4]


IQRL = SHARED | {
    "mlp_dims": [8, 6],
    "enc_mlp_dims": [7],
    "latent_dim": 4,
    "horizon": 3,
    "rho": 0.5,
    "enc_lr": 0.02,
}
IQRL |= {
    "enc_tau": 0.4,
    "policy_noise": 0.5,
    "noise_clip": 0.4,
    "actor_update_freq": 3,
    "saturation_penalty": 0.3,
}
PROJECTED = {"use_latent_projection": True, "projection_mlp_dims": [9], "proj_dim": 5}


@checks(
    [IQRLConfig],
    IQRL | PROJECTED | {"fsq_levels": [5, 4, 3], "q_dropout": 0.2, "enc_dropout": 0.3, "use_rew_loss": True},
    IQRL | ASYMMETRIC | {"use_fsq": False, "use_delta": False, "enc_update_freq": 2, "enc_norm_type": "none"},
    IQRL
    | {"use_tar_enc": False, "use_cosine_similarity_dynamics": False, "grad_clip_norm": 0.01, "nstep": 5},
    IQRL | {"use_tc_loss": False, "use_rew_loss": True},
)
def test_iqrl_learns_as_the_paper_says(cfg):
    agent = assert_learns_like(plain.iqrl, cfg, lambda agent: agent.target_critics.copy)
    width = 4 * len(cfg.fsq_levels) if cfg.use_fsq else 4
    networks = agent.policy.encoder, agent.dynamics, agent.policy.actor, agent.critics
    assert list(map(outputs, networks)) == [[7, width], [8, 6, width], [8, 6, 2], [8, 6, 1]]
    assert outputs(agent.projection) == [9, 5] * cfg.use_latent_projection


@checks([IQRLConfig], IQRL | {"enc_norm_type": "bn", "enc_tau": 1.0})
def test_a_target_encoder_gets_the_batch_statistics(cfg):
    agent, mean = build(cfg, SPEC), 0
    for update in range(20):
        agent.update(batch := windows(agent, update % 2))
        state = batch["observation", "state"][:, 0, 0]
        mean = 0.99 * mean + 0.01 * state.mean(0)
    encoder = agent.policy.encoder
    torch.testing.assert_close(encoder.mlp.input_norm.mean, mean)
    torch.testing.assert_close(encoder.mlp(state), plain_mlp(encoder.mlp, state))
    assert torch.equal(agent.target_encoder({"vector": state}), encoder({"vector": state}))


@checks(
    [IQRLConfig],
    IQRL | {"exploration_noise_start": 0.5, "exploration_noise_end": 0.2, "exploration_noise_num_steps": 3},
)
def test_exploration_adds_the_scheduled_noise(cfg):
    agent, seen = build(cfg, SPEC), {"state": torch.randn(50, 1, 3)}
    centre, radius = torch.tensor([[1.0, 0], [1, 4]])
    for deviation in 0.5, 0.35, 0.2, 0.2:
        torch.manual_seed(1)
        noisy = (agent.policy(seen)[:, 0] - centre) / radius + deviation * torch.randn(50, 2)
        torch.manual_seed(1)
        torch.testing.assert_close(
            agent.policy(seen, explore=True)[:, 0], centre + radius * noisy.clamp(-1, 1)
        )
        agent.observe_batch(step({}, [0], 0, {}), 1)


def test_what_only_critics_see_is_hidden_from_the_policy_by_its_group_too():
    parts = {
        "state": Feature((3,)),
        "sim.mass": Feature((1,)),
        "sim.friction": Feature((1,)),
        "pixels.top": IMAGE,
    }
    cfg, spec = SACConfig(**SAC, critic_obs_types=["sim"]), replace(SPEC, observations=parts)
    agent = build(cfg, spec)
    assert (list(agent.policy.input_spec.observations), agent.privileged.size) == (["state"], 2)
    with pytest.raises(CanterError, match="may name only vectors"):
        build(replace(cfg, critic_obs_types=["pixels"]), spec)


AUGMENTED = VisionConfig(widths=[16, 32, 32, 48], crop=0.75, shift=1, colour=0.4)


def plain_view(frames):
    """[batch, history, 16, 20, 3] as `AUGMENTED` has it in training."""
    tops, lefts = (torch.randint(-1, spare + 2, (len(frames),)) + 1 for spare in (4, 5))
    padded = np.pad(frames, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], "edge").astype(np.float32)
    rows, factors = [], (0.6 + 0.8 * torch.rand(len(frames), 3)).tolist()
    for row, top, left, (brightness, contrast, saturation) in zip(padded, tops, lefts, factors, strict=True):
        row = brightness * row[:, top : top + 12, left : left + 15]
        row = saturation * row + (1 - saturation) * row.mean(-1, keepdims=True)
        rows.append(contrast * row + (1 - contrast) * row.mean((1, 2, 3), keepdims=True))
    return torch.tensor(np.stack(rows)).clamp(0, 255)


def plain_trunk(trunk, images):
    x = (images.movedim(-1, 1) / 255 - 0.5) / 0.25
    for index, (width, stride) in enumerate(zip(AUGMENTED.widths, [4, 2, 1, 2], strict=True)):
        x = F.conv2d(x, trunk[3 * index].weight, trunk[3 * index].bias, stride, min(index, 1))
        x = F.group_norm(x, width // 16).relu()
        assert x.shape[1] == width
    return x


@checks(RL, {"obs_types": ["pixels"], "vision": AUGMENTED, "camera_features": 5, "frame_stack": 2})
def test_a_stack_of_frames_is_augmented_alike_and_then_joined(cfg):
    torch.manual_seed(0)
    policy = cfg.build_policy(CAMERA.select(cfg.obs_types))
    features = getattr(policy, "encoder", policy).features
    camera, frames = features.cameras[0], torch.randint(256, (3, 2, *IMAGE.shape), dtype=torch.uint8)
    for training in True, False:
        torch.manual_seed(1)
        view = plain_view(frames) if training else frames[:, :, 2:14, 2:17]
        maps = plain_trunk(camera.trunk.trunk, torch.cat(view.unbind(1), -1))
        expected = F.layer_norm(camera.head[0](maps.flatten(1)), [5]).tanh()
        torch.manual_seed(1)
        torch.testing.assert_close(
            features({"pixels": frames}, training=training), expected, atol=1e-4, rtol=0
        )


@checks(
    IMITATORS, *({"vision": AUGMENTED, "state_noise": 0.3, "share_trunk": shared} for shared in (True, False))
)
def test_an_imitators_observations_are_augmented_and_go_through_their_trunks(cfg):
    spec = replace(CAMERA, observations={**CAMERA.observations, "pixels.top": IMAGE})
    agent = build(cfg, spec)
    inputs, seen = agent.policy.inputs, observation_at(batch_for(agent), 0)
    torch.manual_seed(1)
    vectors, maps = inputs(seen, augment=True)
    torch.manual_seed(1)
    torch.testing.assert_close(vectors["state"], seen["state"] + 0.3 * torch.randn_like(seen["state"]))
    trunks = [*inputs.trunks] * 2 if cfg.share_trunk else inputs.trunks
    for key, vision in zip(["pixels", "pixels.top"], trunks, strict=True):
        expected = plain_trunk(vision.trunk, plain_view(seen[key]).flatten(0, 1))
        torch.testing.assert_close(maps[key].flatten(0, 1), expected, atol=1e-4, rtol=0)
    assert torch.equal(inputs(seen, augment=False)[0]["state"], seen["state"])


def trunk_input(vision, images):
    seen = []
    vision.trunk.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    vision(images)
    return seen[0]


PROCESSORS = {
    "ViTImageProcessor": ({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}, [-0.6, -0.2, 1]),
    "BitImageProcessor": ({"image_mean": [0.1, 0.2, 0.3], "image_std": [0.1, 0.4, 0.35]}, [1, 0.5, 2]),
    "ConvNextImageProcessor": ({"image_mean": [0.5] * 3, "do_normalize": False}, [0.2, 0.4, 1]),
    "MobileViTImageProcessor": ({}, [1, 0.4, 0.2]),  # blue first
    None: (None, [(0.2 - 0.485) / 0.229, (0.4 - 0.456) / 0.224, (1 - 0.406) / 0.225]),
}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_trunk_gets_its_published_normalisation_from_the_runs_config(tmp_path, processor):
    source, (settings, expected) = (
        shutil.copytree(made(toys.image_model), tmp_path / "m"),
        PROCESSORS[processor],
    )
    if processor:
        published = {"image_processor_type": processor, **settings}
        (source / "preprocessor_config.json").write_text(json.dumps(published))
    cfg = VisionConfig(str(source))
    cfg.adopt(CAMERA)
    shutil.rmtree(source)
    image = torch.tensor([51, 102, 255], dtype=torch.uint8).expand(1, 16, 16, 3)
    assert trunk_input(Vision(cfg), image)[0, :, 0, 0].tolist() == pytest.approx(expected, abs=1e-4)
    grey = image[..., :1]
    assert torch.equal(trunk_input(Vision(cfg, 1), grey), trunk_input(Vision(cfg), grey.expand_as(image)))

    stored = {
        key: value for key, value in json.loads(cfg.architecture).items() if key != "pixel_normalisation"
    }
    (format_1 := replace(cfg, architecture=json.dumps(stored))).adopt(CAMERA)
    assert trunk_input(Vision(format_1), image)[0, :, 0, 0].tolist() == pytest.approx(PROCESSORS[None][1])


def test_a_damaged_image_processor_is_never_replaced_by_a_guess(tmp_path):
    source = shutil.copytree(made(toys.image_model), tmp_path / "model")
    (source / "preprocessor_config.json").write_text('{"image_mean": [0.5')
    with pytest.raises(CanterError, match=r"Cannot load agent\.vision\.trunk"):
        VisionConfig(str(source)).adopt(CAMERA)


@checks([*RL, *IMITATORS], also="vision.trunk vision.architecture")
def test_a_pretrained_trunk_gives_the_published_models_features(cfg):
    from transformers import AutoModel

    source, images = made(toys.image_model), torch.randint(256, (2, *IMAGE.shape), dtype=torch.uint8)
    cfg = replace(cfg, obs_types=["pixels"], vision=VisionConfig(str(source), crop=1))
    cfg.adopt(CAMERA)
    fetch_pretrained(policy := cfg.build_policy(CAMERA))
    (vision,) = (module for module in policy.train().modules() if isinstance(module, Vision))
    expected = AutoModel.from_pretrained(source)(trunk_input(vision, images)).last_hidden_state
    torch.testing.assert_close(vision(images), expected)


OPTIMISER = {"lr": 0.01, "trunk_lr": 0.003, "betas": [0.7, 0.8], "weight_decay": 0.5, "warmup_steps": 1}
OPTIMISER |= {"decay_steps": 4, "grad_clip_norm": 0.05, "ema_decay": 0.6}


@checks(IMITATORS, *(OPTIMISER | {"lr_schedule": shape} for shape in ("cosine", "linear", "constant")))
def test_trunk_and_head_learn_as_one_adamw_with_one_gradient_norm(cfg):
    small = {"widths": [8]} if isinstance(cfg, DiffusionConfig) else {"width": 8, "feedforward": 8}
    agent = shaken(build(replace(cfg, vision=VisionConfig(str(made(toys.image_model))), **small), CAMERA))
    agent.adopt_policy()
    batch, trained = batch_for(agent), dict(agent.trained.named_parameters())
    theirs, averaged = ({key: weight.detach().clone() for key, weight in trained.items()} for _ in range(2))
    groups = [
        {"params": [w for key, w in theirs.items() if ("trunks" in key) == is_trunk]} for is_trunk in (0, 1)
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.7, 0.8), weight_decay=0.5)
    factors = {"cosine": [0.5, 1, 0.75, 0.25], "linear": [0.5, 1, 2 / 3, 1 / 3], "constant": [0.5, 1, 1, 1]}
    for update, factor in enumerate(factors[cfg.lr_schedule], 1):
        torch.manual_seed(update)
        loss = agent.losses(agent.trained, batch, batch["valid"].float().mean(), augment=True)["loss"]
        gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        for weight, gradient in zip(theirs.values(), gradients, strict=True):
            weight.grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(theirs.values(), 0.05)
        for group, rate in zip(optimiser.param_groups, (0.01, 0.003), strict=True):
            group["lr"] = rate * factor
        optimiser.step()
        averaged = {key: w.lerp(theirs[key], 1 - min(1 - update**-0.75, 0.6)) for key, w in averaged.items()}
        torch.manual_seed(update)
        assert agent.update(batch)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.05
    torch.testing.assert_close(trained, theirs, atol=1e-5, rtol=0)
    torch.testing.assert_close(dict(agent.policy.named_parameters()), averaged, atol=1e-5, rtol=0)


CHUNKS = {"history": 3, "horizon": 6, "n_action_steps": 2}
DIFFUSION = CHUNKS | {
    "widths": [8, 12],
    "level_width": 6,
    "keypoints": 3,
    "camera_width": 5,
    "encoder_dims": [7, 9],
}
DIFFUSION |= {"noise_levels": 12, "sampling_steps": 4, "temperature": 0.7, "vision": VisionConfig(widths=[4])}


@checks(
    [DiffusionConfig],
    DIFFUSION | {"noise_draws": 5, "mask_padding": True},
    DIFFUSION | {"noise_draws": 1, "prediction": "v", "sampler": "ddpm"},
    DIFFUSION | {"noise_draws": 2, "prediction": "epsilon"},
)
@torch.no_grad()
def test_diffusion_policy_learns_and_samples_as_diffusers_does(cfg):
    import diffusers

    agent = shaken(build(cfg, CAMERA))
    policy, batch, draws = agent.policy, batch_for(agent), cfg.noise_draws
    networks = policy.cameras, policy.encoder, policy.denoiser.blocks
    assert list(map(outputs, networks)) == [[3, 5], [7, 9], [8, 8, 12, 8]]
    seen, action, valid = observation_at(batch, 0), batch["action"], batch["valid"]
    denoise = plain.denoiser(cfg, policy, seen["state"], policy.inputs.trunks[0](seen["pixels"]))
    scheduler = getattr(diffusers, f"{cfg.sampler.upper()}Scheduler")(
        12,
        beta_schedule="squaredcos_cap_v2",
        prediction_type={"v": "v_prediction"}.get(cfg.prediction, cfg.prediction),
        timestep_spacing="leading" if cfg.prediction == "epsilon" else "trailing",
    )

    torch.manual_seed(1)
    timesteps, noises, errors = torch.randint(12, (4, draws)), torch.randn(4, draws, 6, 2), []
    for timestep, noise in zip(timesteps.T, noises.unbind(1), strict=True):
        targets = {"sample": action, "epsilon": noise, "v": scheduler.get_velocity(action, noise, timestep)}
        error = (
            denoise(scheduler.add_noise(action, noise, timestep), timestep) - targets[cfg.prediction]
        ) ** 2
        errors.append(error[valid] if cfg.mask_padding else error)
    torch.manual_seed(1)
    torch.testing.assert_close(agent.validation_losses(batch)["loss"], torch.stack(errors).mean())

    scheduler.set_timesteps(4)
    torch.manual_seed(2)
    x = 0.7 * torch.randn(4, 6, 2)
    for timestep in scheduler.timesteps:
        x = scheduler.step(denoise(x, timestep[None]), timestep, x).prev_sample
    torch.manual_seed(2)
    torch.testing.assert_close(policy(seen), x[:, 2:4], atol=1e-4, rtol=0)


@checks([DiffusionConfig], {"denoiser": "unet", "widths": [8, 16], "kernel_size": 3})
@torch.no_grad()
def test_the_unet_is_that_of_the_paper(cfg):
    network, chunk = shaken(build(cfg, STATE)).policy.denoiser, torch.randn(2, 16, 2)
    widths = [8, 8, 16, 16, 16, 16, 8, 8]
    film = torch.randn(2, 2 * sum(widths))
    films = film[..., None].split([width for width in widths for _ in range(2)], 1)

    def conv(layer, x, stride=1):
        return F.conv1d(x, layer.weight.view(3, x.shape[1], -1).permute(2, 1, 0), layer.bias, stride, 1)

    def unit(layer, x):
        return F.mish(F.group_norm(conv(layer, x), 8, layer.gain, layer.shift))

    def stage(number, x):
        for index in (2 * number, 2 * number + 1):
            block, (scale, shift) = network.blocks[index], films[2 * index : 2 * index + 2]
            x = unit(block.two, scale * unit(block.one, x) + shift) + block.skip(x.mT).mT
        return x

    low, up = stage(1, conv(network.halvings[0], stage(0, chunk.mT), 2)), network.doublings[0]
    x = stage(3, torch.cat([stage(2, low), low], 1))
    x = F.conv_transpose1d(x, up.weight.view(8, 4, 8).mT, up.shift, 2, 1)
    expected = network.last[1](unit(network.last[0], x).mT)
    torch.testing.assert_close(network(chunk, film), expected, atol=1e-4, rtol=0)


ACT = CHUNKS | {"width": 12, "heads": 3, "feedforward": 7, "latent_dim": 5, "kl_weight": 0.3, "dropout": 0.2}


@checks([ACTConfig], ACT | {"encoder_layers": 2, "decoder_layers": 2, "posterior_layers": 2})
@torch.no_grad()
def test_act_learns_and_acts_as_the_paper_says(cfg):
    agent = shaken(build(cfg, STATE))
    policy, batch = agent.policy, batch_for(agent)
    assert outputs(policy.encoder) == 2 * [12, 12, 12, 12, 7, 12]
    seen, action, valid = observation_at(batch, 0), batch["action"], batch["valid"]
    torch.manual_seed(1)
    chunk, kl = plain.act(cfg, policy, seen["state"], action, valid)
    torch.manual_seed(1)
    loss = agent.losses(policy, batch, valid.float().mean(), augment=True)["loss"]
    torch.testing.assert_close(loss, F.l1_loss(chunk[valid], action[valid]) + 0.3 * kl.sum(1).mean())
    torch.testing.assert_close(policy(seen), plain.act(cfg, policy, seen["state"])[0][:, :2].clamp(-1, 1))


GOALS = {
    "obs_types": ["state", "goal.state"],
    "goal_steps": [3],
    "goal_share": 0.2,
    "default_goal": [0.3, -0.6],
}


@checks(IMITATORS, GOALS)
@torch.no_grad()
def test_a_share_of_windows_gets_a_nearer_goal_and_a_caller_gets_the_default(cfg):
    agent = shaken(build(cfg, CAMERA))
    assert (agent.window.keys, agent.window.observe_at) == (("state", "goal.state"), (0, 3))
    batch = batch_for(agent, 50)
    torch.manual_seed(1)
    goals = agent._with_nearer_goals(batch)["observation", "goal.state"][:, 0, -1]
    torch.manual_seed(1)
    nearer, final = batch["observation", "state"][:, 1, -1], batch["observation", "goal.state"][:, 0, -1]
    assert torch.equal(goals, nearer.where(torch.rand(50, 1) < 0.2, final))

    seen, actions = {"state": batch["observation", "state"][:1, 0]}, []
    for goal in {}, {"goal.state": torch.tensor([[[0.3, -0.6]]])}:
        torch.manual_seed(1)
        actions.append(agent.policy(seen | goal))
    assert torch.equal(*actions)


@checks(IMITATORS, also="text_encoder text_width")
@torch.no_grad()
def test_an_instruction_is_the_text_models_mean_hidden_state(cfg):
    from transformers import AutoModel, AutoTokenizer

    source, texts = made(toys.text_model), ["go left", "go right now"]
    spec = replace(STATE, observations={"instruction": Feature((), "int64")}, instructions=texts)
    (cfg := replace(cfg, text_encoder=str(source))).adopt(spec)
    fetch_pretrained(policy := cfg.build_policy(spec))
    model, tokenize = AutoModel.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    left, right = (
        model(**tokenize(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts
    )
    vectors, _ = policy.inputs({"instruction": torch.tensor([[0], [1]])}, augment=False)
    assert cfg.text_width == 16
    torch.testing.assert_close(
        vectors["instruction"][:, 0], F.normalize(torch.stack([left - right, right - left]))
    )


def test_the_loop_takes_an_agents_batch_size_and_logging_frequency(tmp_path):
    run = imitate(tmp_path, "act", "env=none", "agent.batch_size=5", "agent.logging_freq=3")
    assert [row["update"] for row in run.rows() if "train/loss" in row] == [3, 6]
    assert column(run, "train/samples") == [15, 30]
