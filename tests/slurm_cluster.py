"""A real Slurm on loopback, from a scratch folder: two nodes on this one machine, and no accounting."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from sweeps import until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=120
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=10 RealMemory=70000
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=10 RealMemory=70000
PartitionName=main Nodes=a,b Default=YES MaxTime=2-0 PriorityTier=1
PartitionName=spare Nodes=a,b PriorityTier=1 PreemptMode=CANCEL GraceTime=120
PartitionName=urgent Nodes=a,b PriorityTier=2
"""


def can_start():
    return os.geteuid() == 0 and all(shutil.which(name, path=PATH) for name in PROGRAMS)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextmanager
def cluster():
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        with ExitStack() as free:
            ports = [
                free.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)
            ]
        host = socket.gethostname().partition(".")[0]
        (root / "slurm.conf").write_text(CONFIG.format(root=root, ports=ports, host=host))
        (root / "munge.key").write_bytes(os.urandom(64))
        (root / "munge.key").chmod(0o600)
        cleanup.enter_context(mock.patch.dict(os.environ, SLURM_CONF=str(root / "slurm.conf"), PATH=PATH))

        def start(*command):
            log = cleanup.enter_context((root / "daemons.log").open("a"))
            process = cleanup.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=root))
            cleanup.callback(process.terminate)

        files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        until((root / "munge.socket").exists)
        start("slurmctld", "-D", "-i")
        for node in "ab":
            start("slurmd", "-D", "-N", node)
        until(lambda: ask("sinfo", "-h", "-p", "main", "-o", "%D %T") == "2 idle", 60)
        yield root


def clear():
    ask("scancel", "--user=root")
    until(lambda: not ask("squeue", "-h"))


def show(job):
    return dict(field.partition("=")[::2] for field in ask("scontrol", "-o", "show", "job", job).split())


def release(job):
    """Wait until `job` is requeued, and spare it the two minutes for which Slurm then holds it."""
    until(lambda: show(job)["JobState"] == "PENDING")
    time.sleep(2)  # a node refuses a job that starts in the second in which it was stopped
    ask("scontrol", "update", f"job={job}", "StartTime=now")
