"""A real Slurm, with a node on each host of a `Network`. It ends when they do."""

import os
import subprocess
import time

_CONFIGURATION = """\
ClusterName=test
SlurmctldHost={first.name}({first.address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
KillOnBadExit=1
SelectType=select/cons_tres
GresTypes=gpu
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""
_NODE = "CPUs=16 Gres=gpu:2"
# Slurm hands out any device that it is told is a GPU.
_GPUS = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"


class Slurm:
    def __init__(self, hosts, folder):
        self._first = first = hosts[0]
        nodes = "\n".join(f"NodeName={h.name} NodeAddr={h.address} {_NODE}" for h in hosts)
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        text = _CONFIGURATION.format(first=first, folder=folder, nodes=nodes)
        (folder / "slurm.conf").write_text(text)
        (folder / "gres.conf").write_text(_GPUS)

        self("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        # By force, since other users cannot enter the folder.
        self("munged", "--force", f"--socket={folder}/munge.socket", *files)
        self("slurmctld")
        for host in hosts:
            self("slurmd", host=host)
        self.wait_for(["idle"] * len(hosts), "sinfo", "--noheader", "--Node", "--format=%t")

    def __call__(self, *command, host=None, folder=None):
        """Run a command on the cluster, and return what it prints."""
        path = f"{os.environ['PATH']}:/usr/sbin"
        done = subprocess.run(
            (host or self._first).command(*command, folder=folder),
            env={**os.environ, **self.environment, "PATH": path},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, f"{command} failed: {done.stderr}"
        return done.stdout.strip()

    def wait_for(self, words, *command):
        deadline = time.monotonic() + 120
        while (printed := self(*command).split()) != words:
            assert time.monotonic() < deadline, f"{command} still prints {printed}"
            time.sleep(0.2)
