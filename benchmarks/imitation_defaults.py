"""The PushT recipes for ACT and for the camera, each beside one alternative at a time.

    python benchmarks/imitation_defaults.py act|camera DATASET

DATASET is Diffusion Policy's pusht_cchi_v7_replay.zarr. Stored results are not measured again. The episodes
start from the tuning seeds, which `imitation_scores.py` does not use.
"""

import sys
import tempfile

from common import record, stored, train

STUDIES = {
    "act": (
        "recipe=pusht-act device=cpu threads=1",
        [
            "agent.posterior_layers=0",
            "agent.ensemble_decay=0.01",
            "agent.dropout=0.1",
            "agent.horizon=32",
            "agent.width=128 agent.feedforward=512",
        ],
    ),
    "camera": (
        "recipe=pusht-image device=cpu threads=1",
        [
            "agent.vision.crop=1",
            "agent.vision.crop=0.8",
            "agent.history=2",
            "agent.noise_draws=1",
            "agent.noise_draws=8",
            "agent.keypoints=32",
            "agent.vision.widths=[32,64,64]",
            *("seed=43", "seed=43 agent.noise_draws=8", "seed=43 agent.history=2"),
            *("seed=44", "seed=44 agent.noise_draws=8"),
        ],
    ),
}
SCORING = "num_eval_episodes=100 eval_batch_size=100 eval_every_updates=1000000"


def measure(overrides):
    with tempfile.TemporaryDirectory() as folder:
        rows = train(folder, *overrides.split(), *SCORING.split()).rows()
    last = {key: value for row in rows for key, value in row.items()}
    result = {name: round(last[f"eval/{name}"], 3) for name in ("max_reward", "episodic_success")}
    print(overrides, result, flush=True)
    return result


def main(study, dataset):
    name, (base, alternatives) = f"imitation_defaults_{study}", STUDIES[study]
    results = stored(name).get("results", {})
    for change in ("", *alternatives):
        if (label := change or "the defaults") not in results:
            results[label] = measure(f"{base} dataset.path={dataset} {change}")
            record(name, {"base": base, "seed": 42, "results": results})


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
