"""What `canter eval` does."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from canter.agents.base import Agent
from canter.cfgs.train import TrainConfig
from canter.envs.rollout import Step
from canter.evaluation.rollouts import interval, open_env, play, scores
from canter.logs.videos import VideoRecorder


def score(
    cfg: TrainConfig, agent: Agent, seeds: range, record: Path | None, video: Path | None, update: int
) -> dict[str, Any]:
    """Each measure's mean over one episode per seed, and its 95% interval."""
    with ExitStack() as cleanup:
        env = cleanup.enter_context(closing(open_env(cfg, cfg.env, agent, len(seeds))))
        watchers: list[Callable[[Step], None]] = []
        if record:
            from canter.evaluation.recording import Recorder

            watchers.append(
                cleanup.enter_context(closing(Recorder(record, env.task_spec, cfg.env.label))).add
            )
        if video:
            videos = cleanup.enter_context(closing(VideoRecorder(video)))
            videos.start("eval", update, env)
            watchers.append(lambda step: videos.film("eval", step))
        measures = scores(play(agent, env, seeds, cfg.eval_stop_on_success, watchers))
    return {
        "episodic_success": None,
        **{name: values.mean() for name, values in measures.items()},
        "intervals": {name: interval(name, values) for name, values in measures.items()},
    }
