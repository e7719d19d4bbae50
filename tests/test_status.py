import json
import subprocess
import sys

import pytest
from made_runs import make_run

from canter.cli import main
from canter.runs.folder import RunFolder


def test_a_run_is_running_only_while_something_holds_its_folder(tmp_path, capsys):
    make_run(tmp_path / "a", [1, 2.5], seed=1, state="running")
    make_run(tmp_path / "b", [3], seed=2, state="running")
    with (tmp_path / "a/metrics.jsonl").open("a") as file:
        file.write('{"env_step": 3000, "eval/episodic_return": 9')
    folder = RunFolder(tmp_path / "a")
    main(["status", str(tmp_path)])
    folder.close()
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        line.split()
        for line in (
            "job settings state progress score error",
            "a seed=1 running 2/4 episodes 2.5",
            "b seed=2 died 1/4 episodes 3 ended without a word",
        )
    ]


def test_status_and_report_load_no_torch(tmp_path):
    make_run(tmp_path, [1])
    code = (
        "import sys, canter.reports.page, canter.commands.retry, canter.cli;"
        "canter.cli.main(['status', sys.argv[1], '--json']); assert 'torch' not in sys.modules"
    )
    (row,) = json.loads(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
    assert (row["dir"], row["state"], row["score"]) == (str(tmp_path), "finished", 1)


@pytest.mark.parametrize("command", ["status", "retry", "report"])
def test_a_folder_without_runs_is_named(command, tmp_path):
    with pytest.raises(SystemExit, match=f"{tmp_path} (holds no run|is not a sweep)"):
        main([command, str(tmp_path)])
