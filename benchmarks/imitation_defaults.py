"""The imitation agents' defaults on PushT, each beside one alternative at a time.

    python benchmarks/imitation_defaults.py act|small-cameras|cameras DATASET [JOBS]

DATASET is Diffusion Policy's pusht_cchi_v7_replay.zarr. `cameras` needs a GPU. The episodes start from the
tuning seeds, which `imitation_scores.py` does not use.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from common import record, train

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
    "small-cameras": (
        "recipe=pusht-image device=cpu threads=1",
        [
            "agent.vision.crop=1",
            "agent.vision.crop=0.8",
            "agent.history=2",
            "agent.noise_draws=1",
            "agent.noise_draws=8",
            "agent.keypoints=32",
            "agent.vision.widths=[32,64,64]",
        ],
    ),
    "cameras": (
        "agent=diffusion env=pusht dataset=pusht-image offline_steps=10000 threads=1 data_workers=1",
        [
            "agent.vision.crop=1",
            "agent.vision.crop=0.8",
            "agent.vision.widths=[32,64,128,128]",
            "agent.history=1",
            "agent.noise_draws=2",
            "agent.denoiser=unet agent.widths=[64,128,256] agent.noise_draws=2",
            "agent=act",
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


def main(study, dataset, jobs=1):
    base, alternatives = STUDIES[study]
    with ThreadPoolExecutor(int(jobs)) as pool:
        found = pool.map(measure, [f"{base} dataset.path={dataset} {each}" for each in ("", *alternatives)])
    results = dict(zip(("the defaults", *alternatives), found, strict=True))
    record(f"imitation_defaults_{study}", {"base": base, "seed": 42, "results": results})


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
