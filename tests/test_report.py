import json
import os
import re
import shutil
import subprocess

import matplotlib
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_runs import make_run
from scipy import stats
from sweeps import project, sweep  # noqa: F401

from canter import CanterError, Run
from canter.cli import main
from canter.reports import figures, load_results, statistics, tables
from canter.reports.outside import overlay, read_curves
from canter.utils.video import VideoFile

CSV = "method,task,env_step,mean_return,seeds\nTheirs,walker-walk,1000,70.5,\nTheirs,walker-walk,2000,900,3\n"
ODD = "=1+1 <b>$x^2_%&|"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """SAC has every seed. iQRL's seed 3 is missing on walker-walk, and its seed 2 is short on dog-run."""
    root = tmp_path_factory.mktemp("runs")
    for task, base in (("walker-walk", 800), ("dog-run", 200)):
        for seed in (1, 2, 3):
            make_run(
                root / f"sac-{task}-{seed}", [0, 100, base + 10 * seed], "agent=sac", f"env={task}", seed=seed
            )
    for seed in (1, 2):
        make_run(root / f"iqrl-walker-{seed}", [0, 300, 900 + seed], "env=walker-walk", seed=seed)
    for seed, scores in ((1, [0, 50, 300]), (2, [0, 70]), (3, [0, 60, 400])):
        make_run(root / f"iqrl-dog-{seed}", scores, seed=seed, state="failed" if seed == 2 else "finished")
    video = VideoFile(root / "iqrl-dog-1/videos/eval-000001500.mp4", 10)
    for shade in range(10):
        video.add(np.full((32, 48, 3), 20 * shade, np.uint8))
    video.finish()
    return root


@pytest.fixture(scope="module")
def report(runs, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    (out / "theirs.csv").write_text(CSV.replace("Theirs", "$theirs_"))
    main(["report", str(runs), "--out", str(out), "--compare", str(out / "theirs.csv")])
    return out


def test_seeds_are_pooled_and_gaps_are_marked(runs):
    results = load_results(runs)
    scores = results.scores.set_index(["method", "task"])
    whole = scores.loc["sac", "walker-walk"]
    assert (whole["low"], whole["high"]) == pytest.approx(stats.t.interval(0.95, 2, 820, 10 / 3**0.5))
    assert (whole["seeds"], whole["unequal"], whole["note"]) == (3, False, "")
    assert scores.loc["iqrl", "walker-walk"]["note"] == "no score for seed 3"
    assert scores.loc["iqrl", "dog-run"]["note"].startswith("seed 2 failed with 2,000 steps")
    assert tables.grid(results)[1:3] == [
        ["dog-run return", "257 ± 420 (3)†", "220 ± 25 (3)"],
        ["walker-walk return", "902 ± 6 (2/3)", "820 ± 25 (3)"],
    ]
    curve = results.curves.query("method == 'iqrl' and task == 'dog-run' and axis == 'env_step'")
    assert curve[["x", "mean", "seeds"]].to_numpy().tolist() == [[1000, 0, 3], [2000, 60, 3], [3000, 350, 2]]
    assert results.iqm.set_index("method").loc["sac", "iqm"] == pytest.approx((220 + 230 + 810 + 820) / 4000)


def test_at_compares_runs_at_one_step(runs):
    scores = load_results(runs, at=2000).scores.set_index(["method", "task"])
    assert scores.loc["iqrl", "dog-run"][["mean", "unequal"]].tolist() == [60, False]
    assert load_results(runs, at=5000).scores["note"].str.contains("short of 5,000").all()
    with pytest.raises(CanterError, match="by step 5"):
        load_results(runs, at=5)
    with pytest.raises(CanterError, match="Did you mean 'eval/episodic_return'"):
        load_results(runs, metric="episodic_return")


@pytest.mark.parametrize(
    ("made", "methods"),
    [
        (["agent.lr=0.1 1", "agent.lr=0.1 2", "agent.lr=0.2 3"], {"iqrl lr=0.1": 2, "iqrl lr=0.2": 1}),
        (["agent=sac 1", "agent=sac agent.nstep=7 1", "1"], {"sac nstep=1": 1, "sac nstep=7": 1, "iqrl": 1}),
        (["device=cpu use_wandb=true 1", "num_episodes=5 2"], {"iqrl": 2}),
        (["num_episodes=5 1", "num_episodes=6 1"], {"iqrl num_episodes=5": 1, "iqrl num_episodes=6": 1}),
        (["agent.lr=0.1 1", "env=walker-walk action_repeat=4 1"], {"iqrl": 2}),
        (["1", "1"], {"iqrl": 1}),
    ],
)
def test_methods_are_the_settings_that_matter(made, methods, tmp_path):
    for index, words in enumerate(made):
        *overrides, seed = words.split()
        make_run(tmp_path / str(index), [1], *overrides, seed=int(seed))
    results = load_results(tmp_path)
    assert results.runs["method"].value_counts().to_dict() == methods
    assert any("repeats" in note for note in results.notes) == (len(results.runs) < len(made))


def test_a_job_that_never_started_is_a_missing_seed(project, monkeypatch):  # noqa: F811
    (project / "image.sif").touch()
    monkeypatch.setenv("PATH", "")  # so that the sweep is planned, and not submitted
    sweep("seed=1,2", "agent.lr=0.1,0.2", "hydra/launcher=slurm", "hydra.launcher.container=image.sif")
    make_run(project / "sweep/0", [5], "agent.lr=0.1", "device=cpu")
    results = load_results("sweep")
    assert tables.grid(results)[:2] == [
        ["", "iqrl lr=0.1", "iqrl lr=0.2"],
        ["dog-run return", "5.00 (1/2)", "– (0/2)"],
    ]
    main(["report", "sweep"])
    assert "1 finished" in (project / "sweep/report/index.html").read_text()


def test_offline_runs_go_by_updates(tmp_path):
    make_run(tmp_path, [0.5, 0.25], "env=none", "dataset.path=cups", "offline_steps=9", metric="valid/loss")
    results = load_results(tmp_path)
    assert results.scores.iloc[0][["task", "axis", "mean", "longest"]].tolist() == [
        "cups",
        "update",
        0.25,
        1000,
    ]
    assert results.iqm.empty


@given(st.lists(st.lists(st.floats(0, 1), min_size=2, max_size=6), min_size=1, max_size=4))
def test_the_iqm_is_the_trimmed_mean(tasks):
    point, low, high = statistics.iqm_interval([np.array(task) for task in tasks])
    assert point == pytest.approx(stats.trim_mean(np.concatenate(tasks), 0.25))
    assert low - 1e-9 <= point <= high + 1e-9


def test_the_bootstrap_keeps_tasks_apart():
    assert statistics.iqm_interval([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)
    tasks = np.random.default_rng(0).normal([[0.2], [0.5], [0.6]], 0.1, (3, 8))
    peer = stats.bootstrap(
        tasks, lambda *t, axis: stats.trim_mean(np.concatenate(t, axis), 0.25, axis), method="percentile"
    )
    assert statistics.iqm_interval(tasks)[1:] == pytest.approx(peer.confidence_interval, abs=0.005)


def test_every_file_is_written(report):
    for name in ("curves_steps", "curves_time", "final_scores", "iqm"):
        assert (report / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"/Type3" not in (report / f"{name}.pdf").read_bytes()
    assert sorted(pandas.read_csv(report / "scores.csv")["mean"].round()) == [220, 257, 820, 902]
    assert r"257 $\pm$ 420 (3)$^\dagger$" in (report / "scores.tex").read_text()
    assert "| 902 ± 6 (2/3)" in (report / "scores.md").read_text()


def test_figures_show_outside_curves_and_absent_seeds(runs, tmp_path):
    (tmp_path / "theirs.csv").write_text(CSV)
    overlay(results := load_results(runs), tmp_path / "theirs.csv")
    dog, walker = figures.curves(results, False).axes
    assert [line.get_linestyle() for line in dog.lines] == ["-", "--", "-"]
    assert list(walker.lines[-1].get_ydata()) == [70.5, 900]


def test_a_band_is_seen_to_its_edges_where_the_mean_hardly_moves(tmp_path):
    for seed in (1, 2, 3, 4):
        make_run(tmp_path / str(seed), [100 * seed, 100 * seed + 1], seed=seed)
    results = load_results(tmp_path)
    bottom, top = figures.curves(results, by_time=False).axes[0].get_ylim()
    assert bottom < results.curves["low"].min() and results.curves["high"].max() < top


def test_a_notebook_gets_the_reports_style(tmp_path):
    make_run(tmp_path, [1], "agent.name='$x^$'")  # which is not valid as mathematics
    results = load_results(tmp_path)
    for figure in (
        figures.curves(results, by_time=False),
        figures.final_scores(results),
        Run(tmp_path).plot(),
    ):
        figure.savefig(tmp_path / "figure.pdf")
        assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()
    assert matplotlib.rcParams["text.parse_math"]  # the notebook's own figures keep their style


def test_a_report_overwrites_only_a_report(runs, tmp_path):
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(SystemExit, match=r"scores\.csv is not from a report"):
        main(["report", str(runs), "--out", str(tmp_path)])


def test_names_stay_text(tmp_path):
    make_run(tmp_path, [1], f"agent.name='{ODD}'")
    main(["report", str(tmp_path)])
    page, latex, markdown, csv = (
        (tmp_path / "report" / name).read_text()
        for name in ("index.html", "scores.tex", "scores.md", "scores.csv")
    )
    assert "<b>" not in page and "=1+1 &lt;b&gt;" in page
    assert r"\$x\textasciicircum{}2\_\%\&\textbar{}" in latex and r"\<b\>\$x^2\_%\&\|" in markdown
    assert f"\n'{ODD}," in csv


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_works_alone_in_a_browser(report, tmp_path):
    page = (report / "index.html").read_text()
    assert not re.search(r'(src|href)="(?!data:)', page)
    probe = """<script>onload = () => document.title = JSON.stringify([
        [...document.images].map(image => image.naturalWidth > 500), document.querySelector("video").videoWidth,
        document.documentElement.scrollWidth <= innerWidth, document.querySelector(".notes").innerText])</script>"""
    (tmp_path / "page.html").write_text(page + probe)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [
        "chromium",
        *flags.split(),
        "--disable-component-update",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command += [
        f"--user-data-dir={tmp_path}/profile",
        "--window-size=500,800",
        "--dump-dom",
        tmp_path / "page.html",
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=240).stdout
    images, video_width, fits, notes = json.loads(re.search("<title>(.*?)</title>", shown)[1])
    assert (images, video_width, fits) == ([True] * 4, 48, True) and "no score for seed 3" in notes


@given(
    st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.permutations(range(5))
)
def test_outside_curves_as_people_save_them(tmp_path_factory, separator, ending, excel, order):
    header, *rows = (line.split(",") for line in CSV.replace("walker-walk", "Walker_Walk").splitlines())
    lines = [
        separator.join(row[i] for i in order) for row in ([name.title() for name in header], *rows, [""] * 5)
    ]
    file = tmp_path_factory.mktemp("csv") / "theirs.csv"
    file.write_bytes(ending.join(["\ufeffResults"] * excel + lines).encode())
    assert read_curves(file).to_numpy().tolist() == [
        ["Theirs", "walker-walk", x, y] for x, y in ((1000, 70.5), (2000, 900))
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1000", "1.000", "line 2: env_step is '1.000'"),
        ("70.5", '"70,5"', "line 2: mean_return is '70,5'"),
        ("2000", "1000", "line 3 gives Theirs a second return"),
        ("900", "900,5", "line 3 does not match the header"),
        ("env_step", "step", "needs a header"),
        ("walker-walk", "hopper-hop", "has no curve for dog-run, walker-walk"),
    ],
)
def test_unclear_outside_curves_are_refused(old, new, message, runs, tmp_path):
    (tmp_path / "theirs.csv").write_text(CSV.replace(old, new))
    with pytest.raises(SystemExit, match=message):
        main(["report", str(runs), "--compare", str(tmp_path / "theirs.csv")])
