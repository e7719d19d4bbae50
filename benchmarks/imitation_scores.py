"""The PushT recipes' scores on start states that no tuning has used.

    OMP_NUM_THREADS=1 python benchmarks/imitation_scores.py DATASET FOLDER [RECIPE ...]

DATASET is Diffusion Policy's pusht_cchi_v7_replay.zarr. Each recipe is trained into FOLDER/RECIPE unless that
run is there already. Its last checkpoint is scored beside the same policy untrained.
"""

import json
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from common import record, stored

import canter
from canter.agents.common.building import build_policy
from canter.deploy.loading import load_trained
from canter.evaluation.rollouts import interval, open_env, play, scores
from canter.runs.resume import saved_config

SEED, UNTRAINED_EPISODES = 1000, 50
EPISODES = {"pusht-state": 200, "pusht-act": 100, "pusht-image": 100}
PAPERS_SAMPLER = {"sampler": "ddpm", "sampling_steps": 100, "temperature": 1.0}


def score(cfg, policy, episodes):
    with closing(open_env(cfg, cfg.env, policy.input_spec, episodes)) as env:
        measures = scores(play(policy, env, range(SEED, SEED + episodes), stop_on_success=False, updates=0))
    result = {"episodes": episodes}
    for name in ("max_reward", "episodic_success"):
        result[name] = round(measures[name].mean(), 4)
        result[f"{name}_interval"] = [round(end, 3) for end in interval(name, measures[name])]
    return result


def measure(recipe, dataset, folder):
    result = {}
    if not folder.exists():
        start = time.process_time()
        canter.train(
            canter.load_config(
                f"recipe={recipe}", f"dataset.path={dataset}", f"run_dir={folder}", "device=cpu"
            )
        )
        result["training_cpu_s"] = round(time.process_time() - start)
    run = canter.Run(folder)
    cfg, (policy, settings, spec) = saved_config(run), load_trained(run, "last", "cpu")
    result |= {"training_seed": cfg.seed, "updates": cfg.offline_steps, "threads": cfg.threads}
    result["trained"] = score(cfg, policy, EPISODES[recipe])

    torch.manual_seed(0)
    untrained = build_policy(settings, spec)
    untrained.inputs.coordinates = policy.inputs.coordinates
    result["untrained"] = score(cfg, untrained, UNTRAINED_EPISODES)
    if recipe == "pusht-state":
        policy.cfg = replace(settings, **PAPERS_SAMPLER)
        result["with DDPM, 100 steps"] = score(cfg, policy, EPISODES[recipe])
    return result


def main(dataset, folder, *recipes):
    for recipe in recipes or EPISODES:
        result = measure(recipe, dataset, Path(folder, recipe))
        record("imitation_scores", stored("imitation_scores") | {"first_seed": SEED, recipe: result})
        print(recipe, json.dumps(result))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
