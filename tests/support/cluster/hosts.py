"""Test hosts on one machine, made of namespaces.

Each has its own name, address, processes, /tmp and /dev/shm, on a bridge with no route out. The test runs on a fourth,
"outside", which owns the bridge and serves S3. All of them end with it.
"""

import functools
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import ROOT, run, starts_a_cluster
from tests.support.stores import s3
from tests.support.waiting import until

ADDRESSES = {"a": "10.9.0.1", "b": "10.9.0.2", "c": "10.9.0.3", "outside": "10.9.0.100"}
NAMES = "a", "b", "c"

_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
_AS_ROOT = ["--map-root-user"] * (os.getuid() != 0)
# The shell stays, since the first process of a namespace has to collect the orphans.
_BOOT = """set -e
echo "$HOST" > /proc/sys/kernel/hostname
mount -t tmpfs tmpfs /dev/shm
mkdir -m 1777 /dev/shm/.tmp
for kept in $KEPT; do mkdir -p /dev/shm/.$kept; mount --rbind /$kept /dev/shm/.$kept; done
mount --rbind /dev/shm/.tmp /tmp
echo "$HOSTS" > /dev/shm/.hosts; mount --bind /dev/shm/.hosts /etc/hosts
"$@"; exit $?"""


def _booting(name, shared, *command):
    """Give the command that makes a host, which sees the folder `shared`."""
    kept = [str(path)[1:] for path in {ROOT, Path(sys.prefix), Path(shared)} if path.is_relative_to("/tmp")]
    hosts = "\n".join(["127.0.0.1 localhost", *(f"{address} {host}" for host, address in ADDRESSES.items())])
    variables = f"HOST={name}", f"KEPT={' '.join(sorted(kept))}", f"HOSTS={hosts}"
    return ["env", *variables, *_UNSHARE, *_AS_ROOT, "sh", "-c", _BOOT, "sh", *command]


def isolated(shared, *command):
    """Give the command that runs `command` on the host "outside"."""
    unset = [f"--unset={name}" for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "RAY_ADDRESS", "TMPDIR")]
    ray = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1", "RAY_USAGE_STATS_ENABLED=0"
    return ["env", *unset, *ray, *_booting("outside", shared, *command)]


def on_test_hosts(test):
    """For a test that takes `hosts`, whose `folder` they all share."""

    def outside(tmp_path):
        if (tried := subprocess.run(isolated(tmp_path, "true"), capture_output=True, text=True)).returncode:
            pytest.skip(f"test hosts need namespaces, which are not allowed here: {tried.stderr.strip()}")
        code = f"import tests.conftest, {test.__module__} as m; m.{test.__name__}.inside({str(tmp_path)!r})"
        run(*isolated(tmp_path, sys.executable, "-c", code))

    def inside(folder):
        with making_hosts(Path(folder)) as hosts:
            test(hosts)

    outside.inside = inside
    return pytest.mark.slow(pytest.mark.timeout(900)(starts_a_cluster(outside)))


@contextmanager
def making_hosts(folder):
    hosts = Hosts(folder)
    with s3.serve(tempfile.mkdtemp(), ADDRESSES["outside"]) as server:
        os.environ.update(server.env)
        try:
            yield hosts
        except BaseException:
            for log in sorted(folder.glob("*.log"), key=os.path.getmtime):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}")
            raise


class Hosts:
    def __init__(self, folder):
        from pyroute2 import IPRoute  # the other tests are collected without it

        self.folder, self.url = folder, f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"
        self._links, self._inits, self._ports = IPRoute(), {}, {}
        self._links.link("add", ifname="bridge0", kind="bridge")
        self._bridge = _bring_up(self._links, "bridge0", ADDRESSES["outside"])
        for name in NAMES:
            line = _booting(name, folder, "sh", "-c", "echo up; exec sleep infinity")
            booting = subprocess.Popen(line, stdout=subprocess.PIPE)
            assert booting.stdout.readline() == b"up\n"
            (self._inits[name],) = psutil.Process(booting.pid).children()
            pid = self._inits[name].pid
            self._links.link("add", ifname=f"to-{name}", kind="veth", peer={"ifname": "eth0", "net_ns_pid": pid})
            self._ports[name] = _bring_up(self._links, f"to-{name}")
            with IPRoute(netns=f"/proc/{pid}/ns/net", flags=0) as own:
                _bring_up(own, "eth0", ADDRESSES[name])
        self.heal()

    def start(self, host, *command, **env):
        """Start a command. `.output()` reads what it has printed."""
        entering = ["nsenter", "--net", "--uts", "--mount", "--pid", f"--wd={ROOT}", "--target"]
        line = [*entering, self._inits[host].pid, *command] if host in NAMES else command
        with open(log := self.folder / f"{host}-{uuid.uuid4().hex[:6]}.log", "w") as file:
            process = subprocess.Popen(list(map(str, line)), env=os.environ | env, stdout=file, stderr=file)
        process.output = functools.partial(log.read_text, errors="replace")
        return process

    def run(self, host, *command, **env):
        process = self.start(host, *command, **env)
        assert process.wait(120) == 0, process.output()
        return process.output()

    def processes(self, host, matching=""):
        """List the live processes that were started there, and have `matching` in their command lines."""
        init = self._inits.get(host, psutil.Process(1))
        namespace, found = os.readlink(f"/proc/{init.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_there = process != init and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                line = " ".join(process.cmdline())
                if is_there and line and matching in line and line != "sleep infinity":
                    found.append(process)
        return found

    def files(self, host, pattern):
        return list(Path(f"/proc/{self._inits[host].pid}/root").glob(pattern))

    def listening(self, host):
        """Give the addresses at which anything there takes TCP connections."""
        code = "import psutil; print(*(one.laddr.ip for one in psutil.net_connections() if one.status == 'LISTEN'))"
        return {address.removeprefix("::ffff:") for address in self.run(host, sys.executable, "-c", code).split()}

    def kill(self, host, matching=""):
        """Kill processes. With all of them, it is as if the host had lost power and come back."""

        def all_have_ended():
            for process in (left := self.processes(host, matching)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return not left

        until(all_have_ended)

    def cut(self, host):
        """Drop its packets, in silence."""
        self._links.link("set", index=self._ports[host], master=0)

    def cut_between(self, *hosts):
        for host in hosts:
            self._links.brport("set", index=self._ports[host], isolated=1)

    def heal(self):
        for port in self._ports.values():
            self._links.link("set", index=port, master=self._bridge)
            self._links.brport("set", index=port, isolated=0)


def assert_closed_to_strangers(hosts, host):
    """Check that the cluster of the job on `host` turns away a wrong token, and none."""
    (raylet,) = hosts.processes(host, "raylet/raylet")
    (address,) = [word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--gcs-address=")]
    code = f"from ray._raylet import GcsClient; GcsClient({address!r}).get_all_node_info()"
    for env in ({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a guess"}, {"RAY_AUTH_MODE": "disabled"}):
        stranger = hosts.start(host, sys.executable, "-c", code, **env)
        assert stranger.wait(120) == 1 and "AuthenticationError" in stranger.output(), stranger.output()


def _bring_up(links, name, address=None):
    (index,) = links.link_lookup(ifname=name)
    if address:
        links.link("set", index=1, state="up")  # loopback
        links.addr("add", index=index, address=address, prefixlen=24)
        # A bridge would take the address of one of its ports, and lose it with a cut.
        links.link("set", index=index, address=f"02:00:00:00:00:{int(address.rpartition('.')[2]):02x}")
    links.link("set", index=index, state="up")
    return index


class RayOnHosts:
    """A cluster made by `ray start`, with Ray's default health checks. The head is outside. Each host has a slot."""

    def __init__(self, hosts, names=NAMES):
        self._hosts, self.address = hosts, f"{ADDRESSES['outside']}:6379"
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=uuid.uuid4().hex, RAY_ADDRESS=self.address)
        for name in ("enable_worker_prestart", "prestart_worker_first_driver", "enable_metrics_collection"):
            os.environ[f"RAY_{name}"] = "0"
        self.start_head()
        for name in names:
            self.add(name)

    def start_head(self):
        self._start("outside", "--head", "--include-dashboard=false", "--num-cpus=0")

    def add(self, host):
        self._start(host, f"--address={self.address}", "--num-cpus=2", '--resources={"slot": 1}')

    def revive(self):
        """Start the nodes that have ended."""
        for host in NAMES:
            if not self._hosts.processes(host, "raylet/raylet"):
                self._hosts.kill(host)
                self.add(host)

    def _start(self, host, *options):
        common = f"--node-ip-address={ADDRESSES[host]}", f"--object-store-memory={200 << 20}", "--disable-usage-stats"
        self._hosts.run(host, sys.executable, "-m", "ray.scripts.scripts", "start", *common, *options)
