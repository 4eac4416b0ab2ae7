"""Hosts made of Linux namespaces, and a switch between them. It takes root, and iproute2.

    with Network(2, rate="1gbit") as network:
        first, second = network.hosts
        subprocess.run(second.command("ping", "-c1", first.name))

Each host has its own name, network, processes and /dev/shm, and shares all other files. The
namespaces have no names, so two runs never collide. They last as long as a pipe from this process
is open, so however it ends, they go, with all that runs in them.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

INTERFACE = "eth0"
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_KINDS = ["--net", "--uts", "--mount"]
# As on Debian and Ubuntu, a host's own name stands for a loopback address.
_BOOT = """
hostname "$1"
mount -t tmpfs tmpfs /dev/shm
printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n%s' "$1" "$2" > /dev/shm/hosts
mount --bind /dev/shm/hosts /etc/hosts
rm /dev/shm/hosts
ip link set lo up
echo up
cat
exit  # Not `exec cat`: the first process must reap orphans.
"""


def why_not():
    """Return the reason why no hosts can be made here, or None."""
    if os.geteuid() != 0:
        return "only root can make hosts out of namespaces"
    for program in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(program, path=_PATH):
            return f"`{program}` is not installed"
    try:
        with Network(1):
            return None
    except OSError as error:
        return f"namespaces cannot be made here ({error})"


def move_to(pid):
    """Give this thread, and those that it starts, the network and name of the host with `pid`."""
    for kind in ("net", "uts"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Host:
    def __init__(self, name, address, neighbours=""):
        self.name, self.address = name, address
        unshare = ["unshare", *_KINDS, "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-ec", _BOOT, "sh", name, neighbours],
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.pid = self._holder.pid
        if (answer := self._holder.stdout.readline().strip()) != "up":
            self.power_off()
            raise OSError(answer)

    def command(self, *arguments, folder=None):
        """Return the command that runs `arguments` on this host, in `folder` or the current one."""
        processes = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        enter = ["nsenter", f"--target={self.pid}", *_KINDS, processes]
        return [*enter, "env", f"--chdir={folder or os.getcwd()}", *map(str, arguments)]

    def bytes_sent(self):
        """Return the bytes that have left this host, headers included."""
        for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines():
            name, _, counts = line.partition(":")
            if name.strip() == INTERFACE:
                return int(counts.split()[8])
        raise LookupError(f"{self.name} has no {INTERFACE}")

    def power_off(self):
        """Kill everything on this host."""
        self._holder.stdin.close()
        self._holder.stdout.close()
        self._holder.wait()

    def configure(self, *commands):
        """Run commands such as `ip` on this host's network."""
        done = subprocess.run(
            ["nsenter", f"--target={self.pid}", "--net", "sh", "-ec", "\n".join(commands)],
            env={"PATH": _PATH},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise OSError(done.stderr.strip())


class Network:
    """`count` hosts, named host0 and up. `rate`, such as "1gbit", caps what each can send."""

    def __init__(self, count, rate=None):
        addresses = {f"host{number}": f"10.77.0.{number + 1}" for number in range(count)}
        self.hosts = []
        with ExitStack() as stack:
            self._switch = Host("switch", None)
            stack.callback(self._switch.power_off)
            self._switch.configure("ip link add switch up type bridge")
            for name, address in addresses.items():
                others = "".join(f"{a} {n}\n" for n, a in addresses.items() if n != name)
                self.hosts.append(host := Host(name, address, others))
                stack.callback(host.power_off)
                self._plug_in(host, rate)
            self._stack = stack.pop_all()

    def _plug_in(self, host, rate):
        self._switch.configure(
            f"ip link add {host.name} type veth peer name {INTERFACE} netns {host.pid}",
            f"ip link set {host.name} master switch up",
        )
        host.configure(
            f"ip address add {host.address}/24 dev {INTERFACE}", f"ip link set {INTERFACE} up"
        )
        if rate:
            host.configure(
                f"tc qdisc add dev {INTERFACE} root tbf rate {rate} burst 256kb latency 50ms"
            )

    def cut(self, host):
        """Drop all packets to and from `host`, and tell neither side."""
        self._switch.configure(f"ip link set {host.name} nomaster")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
