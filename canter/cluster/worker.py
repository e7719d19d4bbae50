"""One process of one job of a sweep: `python -m canter.cluster.worker FOLDER`."""

import faulthandler
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from canter.cluster.sweep import Job
from canter.utils import signals
from canter.utils.errors import CanterError
from canter.utils.imports import import_source


def work(job: Job) -> None:
    for folder, copy in job.plan["copies"].items():
        sys.path[:] = [copy if Path(entry).resolve() == Path(folder) else entry for entry in sys.path]
        sys.path.append(copy)

    from canter.cfgs.resolve import from_dict
    from canter.training.train import train

    for source in job.plan["config"]["plugins"]:
        import_source(source, "plugins")
    cfg = from_dict(job.plan["config"])
    cfg.run_dir, cfg.resume = str(job.dir), (job.dir / "config.yaml").exists()
    train(cfg)


def main() -> None:
    job = Job(Path(sys.argv[1]))
    faulthandler.enable()  # a simulator's crash leaves a traceback too
    with signals.deferred():
        try:
            work(job)
        except signals.Interrupted as stop:
            sys.exit(128 + stop.signal)
        except Exception as error:
            message = str(error) if isinstance(error, CanterError) else repr(error)
            with suppress(OSError), job.error_file.open("x") as file:  # the first rank to fail has the cause
                file.write(f"{' '.join(message.split())}\n{traceback.format_exc()}")
            raise


if __name__ == "__main__":
    main()
