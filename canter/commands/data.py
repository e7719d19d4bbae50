"""`canter data`: look into a dataset, or write it as LeRobot v3.0."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from canter.buffers.cache import progress
from canter.buffers.dataset_config import DatasetConfig
from canter.buffers.episode import replay_episodes
from canter.buffers.formats.lerobot_writer import LeRobotWriter, check_empty
from canter.utils.errors import CanterError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("canter data", description="Inspect and convert datasets.")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="show episodes, features, statistics and problems")
    convert = commands.add_parser("convert", help="write a dataset, or a run's replay, as LeRobot v3.0")
    for command in info, convert:
        command.add_argument("path", help="a folder, a file or a Hugging Face id")
        command.add_argument("--episodes", help="such as 0,1,10-19")
        command.add_argument("--cameras", help="such as top,wrist; or none")
        command.epilog = "Settings such as dataset=droid or dataset.image_size=[96,96] shape the data first."
    info.add_argument("--json", action="store_true", help="print JSON")
    info.add_argument("--check", action="store_true", help="decode every frame, not only a sample")
    info.add_argument("--sheet", type=Path, metavar="PNG", help="save a contact sheet of the first episodes")
    convert.add_argument("out", type=Path, help="a new folder")
    convert.add_argument("--video", action="store_true", help="store cameras as lossy H.264 instead of PNG")
    convert.add_argument("--task", help="the text for episodes that have none")
    args, settings = parser.parse_known_args(arguments)
    if strays := [text for text in settings if not text.lstrip("+~").startswith("dataset")]:
        parser.error(f"unrecognized arguments: {' '.join(strays)}")
    if args.command == "info":
        _info(args, _config(args, settings))
    elif (Path(args.path) / "config.yaml").exists() and (Path(args.path) / "status.json").exists():
        if settings or args.episodes or args.cameras:
            raise CanterError("A run's replay is exported whole. Convert the result again to shape it.")
        _export(args)
    else:
        _convert(args, _config(args, settings))


def _config(args: argparse.Namespace, settings: list[str]) -> DatasetConfig:
    cfg = DatasetConfig()
    if settings:
        from canter.cfgs.compose import load_config
        from canter.cfgs.resolve import resolve

        cfg = resolve(load_config(*settings)).dataset
    cfg = replace(cfg, path=args.path)
    if args.episodes is not None:
        cfg = replace(cfg, episodes=args.episodes.split(","))
    if args.cameras is not None:
        cfg = replace(cfg, cameras=[] if args.cameras.lower() == "none" else args.cameras.split(","))
    return cfg


def _info(args: argparse.Namespace, cfg: DatasetConfig) -> None:
    from canter.buffers.dataset import Dataset
    from canter.commands.data_info import describe, save_sheet, summarise

    # Unless a split is asked for, the whole file is described.
    whole = cfg.split is None and cfg.valid_split is None and not cfg.valid_fraction
    dataset = Dataset(replace(cfg, split="all", valid_split="none") if whole else cfg, cached=False)
    summary = summarise(dataset, args.check)
    print(json.dumps(summary, indent=1) if args.json else describe(summary))
    if args.sheet:
        save_sheet(dataset, args.sheet)


def _convert(args: argparse.Namespace, cfg: DatasetConfig) -> None:
    from canter.buffers.conversion import Conversion
    from canter.buffers.dataset import Dataset

    check_empty(args.out)
    dataset = Dataset(replace(cfg, split=cfg.split or "all"), cached=False, spare=cfg.state is None)
    if any(args.out.resolve().is_relative_to(part.source.root) for part in dataset.parts):
        raise CanterError(f"{args.out} is inside the dataset. Choose another place to write to.")
    conversion = Conversion(dataset)
    with _staged(args.out) as folder:
        writer = conversion.write(folder, args.task or dataset.parts[0].source.root.stem, args.video)
    print(f"Wrote {writer.episodes} episodes, {writer.frames} frames to {args.out}")
    for note in [*conversion.notes(), *dataset.problems]:
        print(note)


def _export(args: argparse.Namespace) -> None:
    from canter.runs.replays import load_replays

    check_empty(args.out)
    run = Path(args.path).resolve()
    replays = {name: replay for name, replay in load_replays(run).items() if len(replay)}
    if not replays:
        raise CanterError(f"{run} has no saved replay: it trained from a dataset, or stopped too early.")
    with _staged(args.out) as folder:
        for name, replay in replays.items():
            inner = name if len(replays) > 1 else ""
            writer = LeRobotWriter(folder / inner, replay.spec, args.task or run.name, args.video)
            for episode in progress(replay_episodes(replay), f"Writing {name}"):
                writer.add(episode)
            writer.commit()
            print(f"Wrote {writer.episodes} episodes, {writer.frames} frames to {args.out / inner}")


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` only once it is whole."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            yield (folder := Path(scratch) / "dataset")
            folder.replace(out)
    except OSError as error:
        raise CanterError(f"Cannot write {out}: {error}.") from error
