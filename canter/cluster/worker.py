"""One process of one job of a sweep: `python -m canter.cluster.worker FOLDER`."""

import faulthandler
import io
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from canter.cfgs.secrets import redacted
from canter.cluster import credentials
from canter.cluster.sweep import Job
from canter.utils import signals
from canter.utils.errors import CanterError
from canter.utils.imports import import_source


class _Redacting(io.TextIOWrapper):
    """What a job prints goes into its folder, and an error or a library may quote a credential."""

    def write(self, text: str) -> int:
        super().write(redacted(text))
        return len(text)


def work(job: Job) -> None:
    config, variables = credentials.needed(job.plan)
    os.environ.update(variables)
    for folder, copy in job.plan["copies"].items():
        sys.path[:] = [copy if Path(entry).resolve() == Path(folder) else entry for entry in sys.path]
        sys.path.append(copy)

    from canter.cfgs.resolve import from_dict
    from canter.training.train import train

    for source in config["plugins"]:
        import_source(source, "plugins")
    cfg = from_dict(config)
    cfg.run_dir, cfg.resume = str(job.dir), (job.dir / "config.yaml").exists()
    train(cfg)


def main() -> None:
    job = Job(Path(sys.argv[1]))
    faulthandler.enable()  # a simulator's crash leaves a traceback too
    sys.stdout, sys.stderr = (
        _Redacting(stream.buffer, "utf-8", "backslashreplace", write_through=True)
        for stream in (sys.stdout, sys.stderr)
    )
    with signals.deferred():
        try:
            work(job)
        except signals.Interrupted as stop:
            sys.exit(128 + stop.signal)
        except Exception as error:
            message = str(error) if isinstance(error, CanterError) else repr(error)
            with suppress(OSError), job.error_file.open("x") as file:  # the first rank to fail has the cause
                file.write(f"{' '.join(redacted(message).split())}\n{redacted(traceback.format_exc())}")
            raise


if __name__ == "__main__":
    main()
