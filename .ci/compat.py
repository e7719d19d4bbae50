"""Check what pyproject.toml declares, in new environments as pip resolves them. See docs/install.md."""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = list(PROJECT["optional-dependencies"])
OLDEST_TORCH = next(each for each in PROJECT["dependencies"] if each.startswith("torch>=")).replace(">", "=")
# Every environment needs these, and they are large. pip still replaces one if an extra rules it out.
SHARED = [each for each in PROJECT["dependencies"] if re.match(r"(av|matplotlib|pandas|scipy|torch)\b", each)]
SHOWN = ("torch", "numpy", "mujoco", "dm_control")
MINUTES = {"install": 60, "use": 20, "tests": 180}

ENTER = "source venv/bin/activate; unset PYTHONPATH; export XDG_{CACHE,CONFIG}_HOME=$PWD/home; set -x\n"
SMALL = "debug=true device=cpu compile=false num_eval_episodes=1"
SAC = f"agent=sac-small {SMALL}"
TRAIN = f"canter train {SAC} run_dir=run"
CARTPOLE = f"{TRAIN} env=cartpole-swingup"
FILMED = "capture_eval_video=true && test -s run/videos/$(ls run/videos | head -1)"
DEMOS = shlex.quote(str(ROOT / "tests/stored/1/demos"))
# What a user does with each extra, as a shell script. "core" is canter without any.
USES = {
    "core": f"""
        {CARTPOLE} {FILMED}
        canter eval run --episodes 1
        canter export run policy
        canter train -m {SAC} env=Hopper-v5 hydra/launcher=local hydra.sweep.dir=sweep
        canter report sweep""",
    "wandb": f"WANDB_MODE=offline {CARTPOLE} use_wandb=true && find . -name 'run-*.wandb' | grep .",
    "tensorboard": f"{CARTPOLE} use_tensorboard=true && find run -name 'events.out.*' | grep .",
    "distributed": f"""
        canter train -m {SAC} env=none dataset.path={DEMOS} offline_steps=4 hydra.sweep.dir=sweep \\
            hydra/launcher=local hydra.launcher.tasks_per_node=2
        grep '2 x cpu' sweep/0/train.log""",
    "pusht": f"{TRAIN} env=pusht {FILMED}",
    "aloha": f"{TRAIN} env=aloha max_episode_steps=3 {FILMED}",
    "robosuite": f"{TRAIN} env=robosuite max_episode_steps=3 {FILMED}",
    "hil": f"{TRAIN} env=hil-pick operator=scripted max_episode_steps=3 {FILMED}",
    "metaworld": f"{TRAIN} env=metaworld-reach max_episode_steps=4 {FILMED}",
    "envpool": f"{TRAIN} env=envpool env.name=Go1JoystickFlatTerrain-v1 num_envs=2",
    "pretrained": f"{CARTPOLE} 'agent.obs_types=[pixels]' agent.vision.trunk=microsoft/resnet-18",
    "remote": f"{CARTPOLE} learner.local_actors=1",
    "optuna": f"""
        canter train -m {SAC} env=cartpole-swingup hydra/launcher=local hydra.sweep.dir=sweep \\
            hydra/sweeper=optuna hydra.sweeper.n_trials=1 'agent.lr=interval(1e-4, 1e-3)'
        grep best_value sweep/optimization_results.yaml""",
    "data": f"""
        PYTHONPATH={shlex.quote(str(ROOT / "tests"))} python -c "if True:
            import pathlib, data_makers as make, imagecodecs
            assert imagecodecs.JPEGXL.available
            for maker in make.lerobot, make.diffusion_zarr, make.robomimic, make.rlds:
                maker(pathlib.Path(maker.__name__))"
        for set in lerobot diffusion_zarr rlds; do canter data info $set; done
        canter data convert robomimic converted
        {TRAIN} env=none dataset.path=converted offline_steps=4""",
}
NEEDS = {"distributed": "distributed,data"}  # several processes train only on a dataset


class Check:
    """One row of the table. Its commands write to one log."""

    def __init__(self, name: str, python: str, logs: Path) -> None:
        self.row = {"check": name, "python": Path(python).name, "result": "ok"}
        self.python, self.log = python, logs / f"{name}-{Path(python).name}.log"
        self.log.write_text("")

    def run(self, stage: str, *command: str | Path, cwd: Path = ROOT) -> None:
        self.stage = stage
        with self.log.open("a") as log:
            print("$", shlex.join(map(str, command)), file=log, flush=True)
            nice = ["nice", "-n", "19"] * (stage == "install")
            limit = ["timeout", f"{MINUTES[stage]}m"]
            subprocess.run([*limit, *nice, *command], cwd=cwd, stdout=log, stderr=log, check=True)

    def install(self, venv: Path, *arguments: str | Path, shared: Path | None = None) -> None:
        """Into `venv`, which is made if need be, and then sees the packages of `shared` too."""
        if not venv.exists():
            self.run("install", self.python, "-m", "venv", *["--without-pip"] * bool(shared), venv)
            if shared:
                (packages(venv) / "shared.pth").write_text(str(packages(shared)))
            else:
                self.run("install", venv / "bin/python", "-m", "pip", "install", "--upgrade", "pip")
        self.run("install", venv / "bin/python", "-m", "pip", "install", "--progress-bar=off", *arguments)
        for name in SHOWN:
            found = [
                path for each in (venv, shared) if each for path in packages(each).glob(f"{name}-*-info")
            ]
            self.row[name] = found[0].stem.partition("-")[2] if found else ""

    @contextlib.contextmanager
    def recorded(self, rows: list[dict[str, str]]) -> Iterator["Check"]:
        start = time.monotonic()
        try:
            yield self
        except subprocess.CalledProcessError:
            self.row["result"] = f"{self.stage} FAILED"
        rows.append(self.row | {"seconds": f"{time.monotonic() - start:.0f}"})
        print(*rows[-1].values(), self.log, flush=True)


def packages(venv: Path) -> Path:
    return next(venv.glob("lib/python*/site-packages"))


def check_extras(names: Sequence[str], python: str, logs: Path, rows: list[dict[str, str]]) -> None:
    with tempfile.TemporaryDirectory(prefix="canter-compat-") as scratch:
        shared, folder = Path(scratch, "shared"), Path(scratch, "check")
        with Check("shared", python, logs).recorded(rows) as check:
            check.install(shared, *SHARED)
        if rows[-1]["result"] != "ok":
            return
        for name in names:
            folder.mkdir()
            with Check(name, python, logs).recorded(rows) as check:
                extras = "" if name == "core" else f"[{NEEDS.get(name, name)}]"
                check.install(folder / "venv", "--no-compile", f"{ROOT}{extras}", shared=shared)
                check.run("use", "bash", "-ec", ENTER + USES[name].replace(" && ", "\n"), cwd=folder)
            shutil.rmtree(folder)


def check_tests(options: argparse.Namespace, rows: list[dict[str, str]]) -> None:
    """With every extra at once, on the oldest torch and the newest Python."""
    tools = (ROOT / "requirements.txt").read_text().partition("# Tests and checks")[2].split()
    with (
        tempfile.TemporaryDirectory(prefix="canter-compat-") as scratch,
        Check("tests", options.python[-1], options.logs).recorded(rows) as check,
    ):
        venv = options.keep.resolve() if options.keep else Path(scratch, "venv")
        check.install(venv, f"{OLDEST_TORCH}.*", *tools, "--editable", f"{ROOT}[{','.join(EXTRAS)}]")
        check.run("tests", venv / "bin/python", "-m", "pytest", "-q", *shlex.split(options.pytest))


def main() -> None:
    parser = argparse.ArgumentParser("make compat", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"extras, tests, or any of: {', '.join(USES)} (default: all)"
    )
    parser.add_argument("--python", action="append", help="a Python to use (default: python3.11, python3.12)")
    parser.add_argument("--keep", type=Path, help="a folder in which the tests' environment stays")
    parser.add_argument("--pytest", default="-n auto --maxprocesses 4 --dist worksteal", help="its arguments")
    parser.add_argument("--logs", type=Path, default=ROOT / "output/compat", help="holds each check's output")
    options = parser.parse_args()
    options.python = options.python or ["python3.11", "python3.12"]
    parts = options.parts or ["extras", "tests"]
    if unknown := set(parts) - {"extras", "tests", *USES}:
        parser.error(f"unknown part: {', '.join(sorted(unknown))}")
    if unused := set(EXTRAS) - set(USES):
        parser.error(f"USES has no check for the extra {', '.join(sorted(unused))}")
    options.logs.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")

    rows: list[dict[str, str]] = []
    if names := [name for name in USES if name in parts or "extras" in parts]:
        for python in options.python:
            check_extras(names, python, options.logs, rows)
    if "tests" in parts:
        check_tests(options, rows)

    columns = ["check", "python", "result", *SHOWN, "seconds"]
    table = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in table), sep="\n")
    sys.exit(any(row["result"] != "ok" for row in rows))


if __name__ == "__main__":
    main()
