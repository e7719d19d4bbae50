"""Draw docs/curves.png from the stored results: python benchmarks/draw.py"""

import statistics

import numpy as np
from common import ROOT, stored
from matplotlib.figure import Figure
from sac_scores import EVERY

COLOURS = {"canter": "#1d4ed8", "sbx": "#d97706", "sb3": "#64748b"}
NAMES = {"canter": "canter, sac-small", "sbx": "SBX", "sb3": "Stable-Baselines3"}

scores, curves = stored("sac_scores"), stored("sac_peer_curves")
figure = Figure((3 * len(scores), 2.9), dpi=110, layout="constrained")
for axes, (task, result) in zip(figure.subplots(1, len(scores)), scores.items(), strict=True):
    lines = [("canter", run["clock_s"], run["returns"]) for run in result["canter"].values()]
    for name, times in result["timing"]["ms_per_step"].items():
        for returns in curves[task][name[:3]].values():
            seconds = EVERY * np.arange(1, len(returns) + 1) * statistics.median(times) / 1000
            lines.append((name[:3], result["timing"]["start_s"][name] + seconds, returns))
    for name, seconds, returns in lines:
        axes.plot(np.divide(seconds, 60), returns, color=COLOURS[name], label=NAMES[name], marker=".", ms=4)
    axes.axhline(result["peers"][result["fastest"]]["score"], color="black", lw=0.7, ls=":")
    axes.set(title=task, xlabel="minutes on two cores", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
figure.axes[0].set_ylabel("evaluation return")
handles = {line.get_label(): line for line in figure.axes[0].lines if line.get_label() in NAMES.values()}
figure.legend(handles.values(), handles, loc="outside upper center", ncols=3, frameon=False)
figure.savefig(ROOT / "docs/curves.png")
