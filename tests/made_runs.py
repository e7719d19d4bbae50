"""Run folders with chosen scores, written without training."""

import dataclasses
import functools
import json

import yaml

import canter
from canter.cfgs.resolve import resolve
from canter.cluster.sweep import store


@functools.cache
def _config(*overrides):
    return resolve(canter.load_config(*overrides, "precision=fp32"))


def make_run(folder, scores, *overrides, seed=1, state="finished", every=1000, metric="eval/episodic_return"):
    """`scores` come `every` steps apart, and 100 steps take a second."""
    cfg, steps = _config(*overrides), range(every, every * len(scores) + 1, every)
    progress = {"done": len(scores), "total": 4, "unit": "episodes"}
    store(folder / "status.json", {"state": state, "env": cfg.env.label, "progress": progress})
    config = {"format_version": 1, **dataclasses.asdict(cfg), "seed": seed, "run_dir": str(folder)}
    (folder / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False))
    rows = (
        {
            "env_step": step * metric.startswith("eval"),
            "update": step // 2,
            "elapsed_time": step / 100,
            metric: score,
        }
        for step, score in zip(steps, scores, strict=True)
    )
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder
