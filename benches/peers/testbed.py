"""Two network namespaces, one core for each, and the processes that run in them."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

Command = Sequence[object]

#: Each namespace's end of the veth pair.
INTERFACE = "wire"
#: The timeout for a program to start, and for a run to exit after its duration.
PROCESS_TIMEOUT_SECONDS = 60.0
PROGRAMS_DIRECTORY = Path(__file__).resolve().parents[1] / "programs"


class RunError(Exception):
    """A run failed to produce a sample."""


@dataclass(frozen=True)
class Host:
    """A network namespace. The kernel's address and rnic's are in separate /25 subnets."""

    name: str
    #: The CPU affinity of its processes.
    cores: tuple[int, ...]
    kernel_address: str
    rnic_address: str

    @property
    def core(self) -> int:
        """The only core of a pinned host."""
        (core,) = self.cores
        return core


def run_command(*command: object, text: str | None = None) -> str:
    argv = [str(word) for word in command]
    result = subprocess.run(argv, input=text, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RunError(f"{' '.join(argv)}: {result.stderr.strip()}")
    return result.stdout


class Process:
    """A program in one host's namespace, restricted to that host's cores."""

    def __init__(
        self, host: Host, command: Command, directory: Path, environment: Mapping[str, str]
    ) -> None:
        self.argv = [str(word) for word in command]
        logs = Path(tempfile.mkdtemp(dir=directory))
        self._output, self._errors = logs / "output", logs / "errors"
        cpu_list = ",".join(map(str, host.cores))
        enter = ["ip", "netns", "exec", host.name, "taskset", "--cpu-list", cpu_list]
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                [*enter, "setpriv", "--pdeathsig", "KILL", *self.argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**os.environ, "XDG_RUNTIME_DIR": str(directory), **environment},
                start_new_session=True,
            )

    def read_stdout(self) -> str:
        return self._output.read_text(errors="replace")

    def build_error(self, reason: str) -> RunError:
        message = self._errors.read_text(errors="replace").strip() or self.read_stdout().strip()
        return RunError(f"`{' '.join(self.argv)}` {reason}: {' '.join(message[-400:].split())}")

    def wait_until_ready(self, text: str = "ready") -> None:
        self._wait_until(lambda: text in self.read_stdout())

    def wait_for_log(self, text: str) -> None:
        self._wait_until(lambda: text in self._errors.read_text(errors="replace"))

    def wait_for_listener(self, port: int) -> None:
        """Wait until the kernel has a listener on the port."""
        table = Path(f"/proc/{self._process.pid}/net/tcp")
        self._wait_until(lambda: f":{port:04X} 00000000:0000 0A" in table.read_text())

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PROCESS_TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):  # The process has just exited.
                if condition():
                    return
            time.sleep(0.002)
        raise self.build_error("did not start")

    def wait_for_success(self, seconds: float) -> str:
        # `wait` with a timeout would poll, and take time from the cores being measured.
        try:
            with _timeout(seconds):
                status = self._process.wait()
        except TimeoutError:
            raise self.build_error(f"timed out after {seconds:g} s") from None
        if status != 0:
            raise self.build_error(f"exited with status {status}")
        return self.read_stdout()

    def read_memory_kib(self, field: str) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0])

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@contextmanager
def _timeout(seconds: float) -> Iterator[None]:
    def raise_timeout(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Testbed:
    """Create it in private network and mount namespaces, whose exit frees its resources."""

    def __init__(self, binaries: Path, cores: Sequence[int], seconds: float) -> None:
        self.binaries = binaries
        self.seconds = seconds
        self.server = Host("server", (cores[0],), "192.0.2.1", "192.0.2.129")
        self.client = Host("client", (cores[1],), "192.0.2.2", "192.0.2.130")
        self.hosts = (self.server, self.client)
        #: The client's core in the server's namespace, for two programs on one host.
        self.local_client = replace(self.server, cores=self.client.cores)
        #: Both cores in the server's namespace, for programs that the scheduler places.
        self.unpinned = replace(self.server, cores=tuple(cores))
        self.directory = Path("/run")
        #: A kernel port that no earlier run has used.
        self.port = 2000
        self._processes: list[Process] = []
        self._has_veth = False
        run_command("mount", "-t", "tmpfs", "run", "/run")
        for host in self.hosts:
            run_command("ip", "netns", "add", host.name)
            run_command("ip", "-n", host.name, "link", "set", "lo", "up")
            # Disable TIME-WAIT, which would exhaust the kernel's ephemeral ports.
            self._run_in_namespace(host, "tee", "/proc/sys/net/ipv4/tcp_max_tw_buckets", text="0")

    @contextmanager
    def isolate_run(self) -> Iterator[None]:
        """Create a directory for one run. On exit, remove it, the processes and the veth."""
        self.port += 1
        with tempfile.TemporaryDirectory(dir="/run") as directory:
            self.directory = Path(directory)
            try:
                yield
            finally:
                while self._processes:
                    self._processes.pop().kill()
                if self._has_veth:
                    self._has_veth = False
                    run_command("ip", "-n", self.server.name, "link", "delete", INTERFACE)

    def create_veth(self, mtu: int) -> None:
        """Connect the hosts with a veth pair that has default settings."""
        server, client = ((INTERFACE, "netns", host.name, "mtu", mtu) for host in self.hosts)
        run_command("ip", "link", "add", *server, "type", "veth", "peer", "name", *client)
        self._has_veth = True
        for host in self.hosts:
            run_command("ip", "-n", host.name, "link", "set", INTERFACE, "up")

    def create_delay_line(self, round_trip_ms: float, bottleneck: Command = ()) -> None:
        """Connect the hosts with a relay that delays each packet, and may limit their rate."""
        program = self.compile_program("cc", "delay")
        command = [program, INTERFACE, "peer", round_trip_ms * 500, *bottleneck]
        relay = self.start(self.unpinned, command)
        relay.wait_until_ready()
        move = ("link", "set", "peer", "netns", self.client.name, "name", INTERFACE)
        run_command("ip", "-n", self.server.name, *move)
        for host in self.hosts:
            run_command("ip", "-n", host.name, "link", "set", INTERFACE, "up", "txqlen", 10000)

    def configure_kernel_link(
        self,
        mtu: int,
        *,
        offloads: bool = True,
        loss: float = 0.0,
        delay_ms: float = 0,
        bottleneck: Command = (),
        congestion_control: str = "cubic",
    ) -> None:
        """Connect the hosts' kernel stacks, and set their offloads, path and congestion control."""
        if delay_ms:
            self.create_delay_line(delay_ms, bottleneck)
        else:
            self.create_veth(mtu)
        for host in self.hosts:
            setup = (
                f"address add {host.kernel_address}/25 dev {INTERFACE} noprefixroute\n"
                f"route add 192.0.2.0/25 dev {INTERFACE} congctl {congestion_control}\n"
            )
            run_command("ip", "-n", host.name, "-batch", "-", text=setup)
            if not offloads:
                off = (word for name in ("tx", "rx", "tso", "gso", "gro") for word in (name, "off"))
                self._run_in_namespace(host, "ethtool", "--offload", INTERFACE, *off)
            rules = "flush ruleset\n"
            if loss:
                rules += f"""table ip faults {{ chain loss {{
                    type filter hook prerouting priority raw
                    numgen random mod 1000000 < {round(loss * 1e6)} drop
                }}; }}"""
            self._run_in_namespace(host, "nft", "--file", "-", text=rules)

    def compile_program(self, compiler: str, name: str, *libraries: str) -> Path:
        """Compile `benches/programs/NAME.c` on first use, and return the executable's path."""
        executable, source = Path("/run") / f"{name}.out", PROGRAMS_DIRECTORY / f"{name}.c"
        if not executable.exists():
            run_command("env", compiler, "-O2", "-Wall", "-o", executable, source, *libraries)
        return executable

    def start(self, host: Host, command: Command, **environment: str) -> Process:
        # Programs in both namespaces attach to the server's RNIC through this socket, by default.
        environment.setdefault("RNIC_SOCKET", str(self.directory / "rnic.sock"))
        self._processes.append(Process(host, command, self.directory, environment))
        return self._processes[-1]

    def run_client(self, command: Command, seconds: float) -> str:
        return self.start(self.client, command).wait_for_success(seconds + PROCESS_TIMEOUT_SECONDS)

    @staticmethod
    def _run_in_namespace(host: Host, *command: object, text: str | None = None) -> None:
        run_command("ip", "netns", "exec", host.name, *command, text=text)
