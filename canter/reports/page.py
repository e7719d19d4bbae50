"""Writing a report: its figures, its tables, and one web page that holds them all."""

import base64
from html import escape
from pathlib import Path

from pandas import DataFrame

from canter.reports import figures, tables
from canter.reports.results import Results
from canter.utils.errors import CanterError
from canter.utils.files import write_atomic

PAGE = "index.html"
MAX_VIDEO_BYTES = 50e6
_FIGURES = {
    "curves_steps": "Learning curves: the mean over seeds, with its 95% t-interval.",
    "curves_time": "The same against the time spent training. Waiting in a queue does not count.",
    "final_scores": "Final scores: the mean, its 95% t-interval, and a dot for each seed.",
    "iqm": "The interquartile mean across tasks, with its 95% stratified bootstrap interval.",
}
_FRAMES = ("scores", "iqm", "runs", "curves", "evaluations")
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="generator" content="canter report">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1e293b; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1, li { overflow-wrap: anywhere } h2 { margin-top: 2.5rem; font-size: 1.2rem }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #e2e8f0; text-align: left } td { white-space: nowrap }
figure { margin: 1.5rem 0 } img { max-width: 100% } figcaption, .small { color: #475569; font-size: .87rem }
.notes { background: #fffbeb; border-left: 4px solid #d97706; padding: .6rem 1rem .6rem 2rem }
.videos { display: grid; grid-template-columns: repeat(auto-fill, minmax(14rem, 1fr)); gap: 0 1rem }
video { width: 100% } summary { cursor: pointer }
</style>
"""


def check_out(out: Path) -> None:
    """A report replaces only an earlier report."""
    if out.exists() and not out.is_dir():
        raise CanterError(f"--out names a folder, and {out} is a file.")
    ours = (out / PAGE).is_file() and b'content="canter report"' in (out / PAGE).read_bytes()
    names = {Path(PAGE).stem, *_FIGURES, *_FRAMES}
    if not ours and (taken := [path for path in out.glob("*.*") if path.stem in names]):
        raise CanterError(f"{taken[0]} is not from a report, and would be overwritten. Change --out.")


def write_report(results: Results, out: Path, title: str) -> Path:
    files = {f"{name}.csv": tables.csv(getattr(results, name)).encode() for name in _FRAMES}
    files |= {"scores.md": tables.markdown(results).encode(), "scores.tex": tables.latex(results).encode()}
    notes, pictures = list(results.notes), ""
    if results.evaluations["method"].nunique() > len(figures.COLOURS):
        notes.append(f"The figures show the best {len(figures.COLOURS)} methods, and the tables all of them.")
    drawn = [figures.curves(results, False), figures.curves(results, True), figures.final_scores(results)]
    drawn += [figures.iqm(results)] if len(results.iqm) else []
    for (name, caption), figure in zip(_FIGURES.items(), drawn, strict=False):
        files[f"{name}.png"] = figure.render("png", dpi=200)
        figure.set_layout_engine("none")  # the layout is slow, and the PDF can reuse it
        files[f"{name}.pdf"] = figure.render("pdf")
        source, width = _inline("image/png", files[f"{name}.png"]), round(110 * figure.get_figwidth())
        pictures += _figure(f'<img src="{source}" width="{width}" alt="{caption}">', caption)
    videos, (header, *body) = _videos(results.runs, notes), tables.grid(results)
    states = ", ".join(f"{count} {state}" for state, count in results.runs["state"].value_counts().items())
    parts = [
        f"{_HEAD}<title>{escape(title)}</title><h1>{escape(title)}</h1><p>Runs: {escape(states)}.</p>",
        f'<h2>Scores</h2>{_table(DataFrame(body, columns=header))}<p class="small">{tables.CAPTION}</p>',
        f'<ul class="notes">{"".join(f"<li>{escape(note)}</li>" for note in notes)}</ul>' * bool(notes),
        f"<h2>Figures</h2>{pictures}",
        f'<h2>Videos</h2><div class="videos">{videos}</div>' * bool(videos),
        "<h2>Runs</h2><details><summary>Each run, with the settings that vary</summary>",
        f"{_table(results.runs)}</details></html>",
    ]
    out.mkdir(parents=True, exist_ok=True)
    for kind in ("png", "pdf"):  # an earlier report may have had an IQM where this one has none
        (out / f"iqm.{kind}").unlink(missing_ok=True)
    for name, data in {PAGE: "\n".join(parts).encode(), **files}.items():
        write_atomic(out / name, data)
    return out / PAGE


def _inline(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _figure(content: str, caption: str) -> str:
    return f"<figure>{content}<figcaption>{escape(caption)}</figcaption></figure>"


def _table(frame: DataFrame) -> str:
    table = frame.to_html(index=False, border=0, na_rep="", float_format="{:.8g}".format)
    return f'<div class="table">{table}</div>'


def _videos(runs: DataFrame, notes: list[str]) -> str:
    """For each method and task, the newest video of the seed with the median score."""
    shown, room, left_out = "", MAX_VIDEO_BYTES, 0
    runs = runs.dropna(subset="score")
    runs = runs.assign(video=list(map(_newest_video, runs["dir"], runs["update"]))).dropna(subset="video")
    for _, own in runs.groupby(["task", "method"], sort=False):
        median = own.sort_values("score").iloc[(len(own) - 1) // 2]
        method, task, seed, path = median[["method", "task", "seed", "video"]]
        if path.stat().st_size > room:
            left_out += 1
            continue
        room -= path.stat().st_size
        video = f'<video controls loop muted src="{_inline("video/mp4", path.read_bytes())}"></video>'
        shown += _figure(video, f"{method} on {task}, seed {seed}, update {int(path.stem[-9:]):,}")
    if left_out:
        notes.append(f"{left_out} videos are left out: the page holds {MAX_VIDEO_BYTES / 1e6:g} MB of them.")
    return shown


def _newest_video(folder: str, update: int) -> Path | None:
    """Up to `update`: of an evaluation, else of training."""
    for kind in ("eval", "train"):
        paths = Path(folder).glob(f"videos/{kind}-{'[0-9]' * 9}.mp4")
        # A link in someone else's run could put any file of the reader's into the page.
        if earlier := [path for path in paths if int(path.stem[-9:]) <= update and not path.is_symlink()]:
            return max(earlier)
    return None
