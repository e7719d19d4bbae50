"""What `canter eval` does."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from canter.agents.base import Policy
from canter.cfgs.train import TrainConfig
from canter.evaluation.rollouts import Watcher, interval, open_env, play, scores
from canter.logs.videos import VideoRecorder


def score(
    cfg: TrainConfig, policy: Policy, seeds: range, record: Path | None, video: Path | None, update: int
) -> dict[str, Any]:
    """Each measure's mean over one episode per seed, and its 95% interval."""
    with ExitStack() as cleanup:
        env = cleanup.enter_context(closing(open_env(cfg, cfg.env, policy.input_spec, len(seeds))))
        watchers: list[Watcher] = []
        if record:
            from canter.evaluation.recording import Recorder

            watchers.append(
                cleanup.enter_context(closing(Recorder(record, env.task_spec, cfg.env.label, env.texts))).add
            )
        if video:
            videos = cleanup.enter_context(closing(VideoRecorder(video)))
            videos.start("eval", update, env)
            watchers.append(partial(videos.film, "eval"))
        measures = scores(play(policy, env, seeds, cfg.eval_stop_on_success, update, watchers))
    return {
        "episodic_success": None,
        **{name: values.mean() for name, values in measures.items()},
        "intervals": {name: interval(name, values) for name, values in measures.items()},
    }
