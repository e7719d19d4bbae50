"""iQRL's consistency loss three ways on a small latent: -cosine, the authors' +cosine, and squared error.

python benchmarks/iqrl_loss_sign.py [seed...]
"""

import sys
import tempfile
from unittest import mock

from common import record

from canter import load_config, train
from canter.agents import iqrl

COSINE = iqrl.cosine
LOSSES = {
    "-cosine": (COSINE, []),
    "+cosine": (lambda a, b: -COSINE(a, b), []),
    "squared error": (COSINE, ["agent.use_cosine_similarity_dynamics=false"]),
}


def main(seeds):
    runs = []
    for seed in seeds:
        for name, (similarity, overrides) in LOSSES.items():
            with tempfile.TemporaryDirectory() as folder, mock.patch.object(iqrl, "cosine", similarity):
                settings = ["recipe=iqrl-cartpole", "threads=1", f"seed={seed}", f"run_dir={folder}"]
                rows = train(load_config(*settings, *overrides)).rows("eval/")
            returns = {row["env_step"]: round(row["eval/episodic_return"]) for row in rows}
            latent = {key: round(rows[-1][f"train/{key}"], 3) for key in ("latent_rank_0.01", "codes_in_use")}
            runs.append({"loss": name, "seed": int(seed), "returns": returns, **latent})
            record("iqrl_loss_sign", {"runs": runs})
    for run in runs:
        print(run["loss"], "seed", run["seed"], list(run["returns"].values()))


if __name__ == "__main__":
    main(sys.argv[1:] or [2, 3])
