"""Updates and action chunks of Diffusion Policy and ACT: canter against LeRobot, on the CPU.

    python benchmarks/imitation_speed.py LEROBOT_PYTHON

Both sides have the same architectures, batches and optimiser steps, and no weight averaging. Data loading is
left out. bf16 is timed, on both sides, only where the CPU has units for it. Times are medians.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import torch
from common import record

UNETS = {"unet (64, 128, 256)": ([64, 128, 256], 256), "unet (256, 512, 1024)": ([256, 512, 1024], 64)}
ACT, ACT_BATCH, IMAGE, JOINTS = "act, one 96x96 camera", 8, 96, 14
CAPABILITIES = torch.cpu.get_capabilities()
PRECISIONS = ["fp32"] + ["bf16"] * bool(CAPABILITIES.get("avx512_bf16") or CAPABILITIES.get("amx_bf16"))


def milliseconds(work, seconds=2.5, warm=False):
    if not warm:
        work()
    times = []
    while sum(times) < seconds or len(times) < (1 if warm else 3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 1)


def count(policy):
    return sum(weight.numel() for weight in policy.parameters())


def lerobot_updates(policy, batch):
    optimiser = policy.config.get_optimizer_preset().build(policy.get_optim_params())

    def update(precision):
        with torch.autocast("cpu", enabled=precision == "bf16"):
            loss, _ = policy(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 10)
        optimiser.step()
        optimiser.zero_grad()

    return {f"update_{name}_ms": milliseconds(lambda name=name: update(name)) for name in PRECISIONS}


def lerobot_side():
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies.act.modeling_act import ACTConfig, ACTPolicy
    from lerobot.policies.diffusion.modeling_diffusion import DiffusionConfig, DiffusionPolicy

    def settings(actions, inputs):
        features = {key: PolicyFeature(FeatureType[kind], shape) for key, (kind, shape) in inputs.items()}
        action = {"action": PolicyFeature(FeatureType.ACTION, (actions,))}
        return {"input_features": features, "output_features": action, "device": "cpu"}

    def chunks(rows, horizon, size):
        return {"action": torch.rand(rows, horizon, size), "action_is_pad": torch.zeros(rows, horizon).bool()}

    results = {}
    for name, (widths, rows) in UNETS.items():
        inputs = {"observation.state": ("STATE", (2,)), "observation.environment_state": ("ENV", (18,))}
        policy = DiffusionPolicy(
            DiffusionConfig(horizon=16, n_action_steps=8, down_dims=widths, **settings(2, inputs))
        )
        seen = {key: torch.rand(rows, 2, *shape) for key, (_, shape) in inputs.items()}
        results[name] = {"weights": count(policy), **lerobot_updates(policy, seen | chunks(rows, 16, 2))}
        one = {key: value[:1] for key, value in seen.items()}
        policy.eval()
        for label, steps in (
            ("chunk_10_steps_ms", 10),
            ("chunk_default_ms", policy.diffusion.num_inference_steps),
        ):
            policy.diffusion.num_inference_steps = steps
            results[name][label] = milliseconds(
                lambda p=policy, x=one: p.predict_action_chunk(x), 1.5, warm=steps > 10
            )

    inputs = {
        "observation.state": ("STATE", (JOINTS,)),
        "observation.images.top": ("VISUAL", (3, IMAGE, IMAGE)),
    }
    policy = ACTPolicy(ACTConfig(pretrained_backbone_weights=None, **settings(JOINTS, inputs)))
    seen = {key: torch.rand(ACT_BATCH, *shape) for key, (_, shape) in inputs.items()}
    results[ACT] = {
        "weights": count(policy),
        **lerobot_updates(policy, seen | chunks(ACT_BATCH, 100, JOINTS)),
    }
    return results


def canter_updates(cfg, features, actions, rows):
    from tensordict import TensorDict

    from canter.utils.spec import Spec

    sizes = {"state": features["state"].size, "action": actions}
    ends = {"mean": 0.0, "std": 1.0, "min": -1.0, "max": 1.0}
    stats = {key: {name: [value] * size for name, value in ends.items()} for key, size in sizes.items()}
    agent = cfg.build(Spec(features, [-1.0] * actions, [1.0] * actions, stats))
    seen = {key: torch.rand(rows, 1, cfg.history, *feature.shape) for key, feature in features.items()}
    seen = {key: (255 * value).byte() if features[key].is_image else value for key, value in seen.items()}
    real = torch.ones(rows, cfg.horizon).bool()
    action = torch.rand(rows, cfg.horizon, actions)
    batch = TensorDict({"observation": seen, "action": action, "valid": real}, [rows])
    result = {"weights": count(agent.policy)}
    for cfg.precision in PRECISIONS:
        result[f"update_{cfg.precision}_ms"] = milliseconds(lambda: agent.update(batch))
    return agent.policy, {key: value[:1, 0] for key, value in seen.items()}, result


def canter_side():
    from transformers import ResNetConfig

    from canter import load_config
    from canter.agents.common.graphs import Graphs
    from canter.agents.diffusion import DiffusionConfig
    from canter.cfgs.resolve import resolve
    from canter.utils.spec import Feature

    results = {}
    for name, (widths, rows) in UNETS.items():
        cfg = DiffusionConfig(denoiser="unet", widths=widths, level_width=128, noise_draws=1, ema_decay=0)
        policy, one, results[name] = canter_updates(cfg, {"state": Feature((20,))}, 2, rows)
        assert cfg.sampling_steps == 10
        for suffix, compiled in (("", False), ("_compiled", True)):
            with torch.inference_mode():
                chunk = milliseconds(partial(Graphs(policy, compiled).call, policy, one), 1.5)
            results[name] |= {f"chunk_{steps}{suffix}_ms": chunk for steps in ("10_steps", "default")}

    cfg = resolve(load_config("recipe=act-aloha", "dataset.path=none", "device=cpu", "compile=false")).agent
    resnet18 = ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    cfg.vision.architecture = resnet18.to_json_string()
    features = {"state": Feature((JOINTS,)), "pixels": Feature((IMAGE, IMAGE, 3), "uint8")}
    results[ACT] = canter_updates(cfg, features, JOINTS, ACT_BATCH)[2]
    return results


def main(python):
    from canter.utils.devices import reusing_freed_memory

    printed = subprocess.check_output(
        [python, __file__, "--lerobot"], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    version, theirs = json.loads(printed.splitlines()[-1])
    with reusing_freed_memory():  # as in a run
        ours, speedup = canter_side(), {}
    for name, times in ours.items():
        for key, ms in times.items():
            if key != "weights":
                peer = theirs[name][key.replace("_compiled", "")]
                speedup[f"{name}: {key[:-3]}"] = round(peer / ms, 2)
                print(f"{name:24}{key[:-3]:26}{peer:9.1f} ms{ms:9.1f} ms{peer / ms:7.2f}x")
    record(
        "imitation_speed", {"lerobot_torch": version, "canter": ours, "lerobot": theirs, "speedup": speedup}
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps([torch.__version__, lerobot_side()])) if sys.argv[1] == "--lerobot" else main(
        sys.argv[1]
    )
