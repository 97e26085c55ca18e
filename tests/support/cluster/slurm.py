"""A real Slurm cluster of one node. Start it on a test host, with whose processes it ends."""

import os
import time

from tests.support.waiting import until

_CONFIGURATION = """
ClusterName=tests
SlurmctldHost={host}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/cgroup
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=2
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdLogFile={folder}.log
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} CPUs={cpus}
PartitionName=all Nodes={host} Default=YES State=UP
"""


class Slurm:
    def __init__(self, hosts, host="a"):
        self._hosts = hosts
        self._host = host
        self._folder = hosts.folder / "slurm"
        (self._folder / "spool").mkdir(parents=True)
        text = _CONFIGURATION.format(host=host, folder=self._folder, cpus=os.cpu_count())
        (self._folder / "slurm.conf").write_text(text)
        (self._folder / "cgroup.conf").write_text("CgroupMountpoint=/sys/fs/cgroup\n")
        os.environ["SLURM_CONF"] = str(self._folder / "slurm.conf")
        for daemon in ("slurmctld", "slurmd"):
            hosts.start(host, daemon, "-D")
        until(lambda: "idle" in self.run("sinfo"))

    def run(self, *command):
        return self._hosts.run(self._host, *command)

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", f"--output={self._hosts.folder}/slurm-%j.log", *arguments).strip()

    def output(self, job):
        log = self._hosts.folder / f"slurm-{job}.log"
        return log.read_text() if log.exists() else ""

    def state(self, job):
        time.sleep(0.5)  # each command leaves a log
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").strip()
