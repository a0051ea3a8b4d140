"""rnic through each of its interfaces, and the raw port beneath it."""

import json
import math
import time
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from peers import kernel, parsers
from peers.model import DELAY_WARMUP_SECONDS, MIB, Metric, Sample, Workload
from peers.testbed import INTERFACE, PROCESS_TIMEOUT_SECONDS, Command, Host, Process, Testbed

TARGET_PORT = 7471
#: perftest and `fi_pingpong` print nothing when they start to listen, so the client sleeps.
LISTEN_SECONDS = 0.6


@dataclass(frozen=True)
class Settings:
    """The settings of a configuration that differ from the defaults."""

    #: A `port.kind`, or "virtio" for a `virtio_user` client and a vhost server.
    port: str = "memif"
    markers: bool = False
    shared_receives: bool = False

    def __str__(self) -> str:
        return self.port + ", markers" * self.markers + ", SRQ" * self.shared_receives

    def create_link(self, testbed: Testbed, workload: Workload) -> None:
        if self.port not in ("memif", "virtio"):
            testbed.create_veth(workload.mtu)

    def write_config(
        self, testbed: Testbed, host: Host, workload: Workload, *, target: bool = False
    ) -> Path:
        kind = "vdev" if self.port == "virtio" else self.port
        lines = ["[port]", f'kind = "{kind}"', f'address = "{host.rnic_address}/25"']
        lines += [f"mtu = {workload.mtu}"]
        if self.port == "memif":
            lines += ['device = "link.sock"', f'role = "{host.name}"']
        elif self.port == "virtio":
            socket = testbed.directory / "vhost.sock"
            vhost, virtio = f"net_vhost0,iface={socket},tso=1", f"net_virtio_user0,path={socket}"
            lines += [f'device = "{vhost if host == testbed.server else virtio}"']
        else:
            lines += [f'device = "{INTERFACE}"']
        lines += ["[dataplane]", f"cores = [{host.core}]"]
        if self.markers:
            lines += ["[mpa]", "markers = true"]
        if workload.loss or workload.delay_ms:
            lines += [
                "[faults]",
                f'delay = "{workload.delay_ms * 500}us"',
                f"drop = {workload.loss}",
                f"seed = {testbed.port * 2 + host.core}",
            ]
        if target:
            lines += ["[target]", f"port = {TARGET_PORT}", "ports = 4"]
            lines += ["shared_receives = 1024"] * self.shared_receives
        path = testbed.directory / f"{host.name}.toml"
        path.write_text("\n".join(lines) + "\n")
        return path


def _start_target(testbed: Testbed, workload: Workload, settings: Settings) -> Process:
    settings.create_link(testbed, workload)
    config = settings.write_config(testbed, testbed.server, workload, target=True)
    server = testbed.start(testbed.server, [testbed.binaries / "rnic", "run", config])
    server.wait_until_ready()
    return server


def _run_load(
    testbed: Testbed, workload: Workload, config: Path | None, *extra_args: object, to: str = ""
) -> str:
    """Run the generator: embedded, or with no configuration attached to the server itself."""
    command: list[object] = [
        testbed.binaries / "rnic",
        "load",
        *([config] if config else []),
        "--json",
    ]
    command += ["--to", f"{to or testbed.server.rnic_address}:{TARGET_PORT}"]
    if workload.bulk:
        command += ["--op", "write", "--size", "64KiB", "--depth", 16, "--probe"]
    else:
        command += ["--op", "connect" if workload.reconnect else workload.op]
        command += ["--size", workload.size, "--depth", workload.depth]
    command += ["--connections", workload.connections, "--idle-connections", workload.idle]
    command += ["--exercise-idle"] * workload.exercise_idle
    command += ["--working-set", workload.working_set] * bool(workload.working_set)
    # Long enough to touch every page once.
    command += ["--warmup", "1500ms"] * (max(workload.working_set, workload.size) >= 64 * MIB)
    command += ["--warmup", f"{DELAY_WARMUP_SECONDS}s"] * bool(workload.delay_ms)
    command += ["--offset", workload.offset] * bool(workload.offset)
    if "--count" not in extra_args:
        command += ["--duration", f"{round(workload.get_duration(testbed) * 1e3)}ms"]
    seconds = workload.get_duration(testbed) + workload.idle / 300
    return testbed.run_client([*command, *extra_args], seconds)


@dataclass(frozen=True)
class Load:
    """`rnic load`, embedded, against the built-in target."""

    settings: Settings = Settings()

    @property
    def name(self) -> str:
        return f"rnic load ({self.settings})"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        start_time = time.monotonic()
        server = _start_target(testbed, workload, self.settings)
        startup_time, resident = time.monotonic() - start_time, server.read_memory_kib("VmRSS")
        text = _run_load(
            testbed, workload, self.settings.write_config(testbed, testbed.client, workload)
        )
        report = json.loads(text)
        sample = (
            parsers.parse_latency(report["probe"]) if workload.bulk else parsers.parse_load(text)
        )
        # The target's peak RSS, which does not depend on the time of sampling.
        sample[Metric.RESIDENT] = (server.read_memory_kib("VmHWM") - resident) / report[
            "connections"
        ]
        sample[Metric.STARTUP] = startup_time * 1e3
        sample[Metric.REGISTRATION] = report["register_seconds"] * 1e6
        return sample


@dataclass(frozen=True)
class SafeApi:
    """A program on the safe Rust API, embedded, against the built-in target."""

    on_tokio: bool = False

    @property
    def name(self) -> str:
        return "Rust API" + " (tokio)" * self.on_tokio

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        _start_target(testbed, workload, Settings())
        config, seconds = (
            Settings().write_config(testbed, testbed.client, workload),
            workload.get_duration(testbed),
        )
        command: list[object] = [
            "env",
            f"RNIC_CONFIG={config}",
            testbed.binaries / "rnic-api-bench",
            *["--tokio"] * self.on_tokio,
        ]
        command += [
            f"{testbed.server.rnic_address}:{TARGET_PORT}",
            workload.op,
            workload.size,
            workload.depth,
        ]
        return parsers.parse_load(testbed.run_client([*command, seconds], seconds))


@dataclass(frozen=True)
class Attached:
    """`rnic load` attached to the target's RNIC.

    Two cores hold one shard and one application, so this shard runs both ends of the connection.
    """

    memory: str = "allocator"

    @property
    def name(self) -> str:
        return f"rnic load (attached, {self.memory} memory)"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        _start_target(testbed, workload, Settings())
        return parsers.parse_load(
            _run_load(testbed, workload, None, "--memory", self.memory, to="127.0.0.1")
        )


@dataclass(frozen=True)
class Local:
    """The workload of `Attached`, with the generator embedded beside the target."""

    name = "rnic load (embedded, one shard for both ends)"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        config = testbed.directory / "local.toml"
        config.write_text(f"[dataplane]\ncores = [{testbed.client.core}]\n[target]\n")
        return parsers.parse_load(_run_load(testbed, workload, config, to="127.0.0.1"))


@dataclass(frozen=True)
class Drift:
    """The growth of the target's RSS over a million connections, after a warm-up."""

    name = "rnic load"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        server, cycles = _start_target(testbed, workload, Settings()), 1_000_000
        config = Settings().write_config(testbed, testbed.client, workload)
        _run_load(testbed, workload, config, "--count", cycles // 5)
        before = server.read_memory_kib("VmRSS")
        _run_load(testbed, workload, config, "--count", cycles)
        return {Metric.DRIFT: (server.read_memory_kib("VmRSS") - before) * 1024 / cycles}


class Mode(Enum):
    """Which RNIC a verbs program uses."""

    #: Each program has its own, at one end of memif.
    EMBEDDED = "embedded"
    #: Both share that of `rnic run`.
    ATTACHED = "attached"
    #: Both share the one that `rnic exec` starts, and neither is pinned.
    PRIVATE = "private"
    #: Each has its own from `rnic exec --network host`, at one end of the baselines' veth.
    HOST_NETWORK = "--network host"


def start_verbs_program(
    testbed: Testbed, workload: Workload, mode: Mode, host: Host, command: Command
) -> Process:
    """Start `command` under `rnic exec`. `Mode.PRIVATE` ignores `host`."""
    options: Command = []
    environment: dict[str, str] = {}
    if mode is Mode.EMBEDDED:
        options = ["--config", Settings().write_config(testbed, host, workload)]
    elif mode is Mode.PRIVATE:
        host = testbed.unpinned
    elif mode is Mode.HOST_NETWORK:
        options = ["--network", "host"]
        environment["RNIC_SOCKET"] = str(testbed.directory / f"{host.name}.sock")
    rnic = testbed.binaries / "rnic"
    return testbed.start(host, [rnic, "exec", *options, "--", *command], **environment)


def _run_verbs_pair(
    testbed: Testbed, workload: Workload, mode: Mode, server: Command, client: Command
) -> str:
    """Run two unmodified programs, with a veth for their side channel."""
    testbed.configure_kernel_link(1500)
    rnic = testbed.binaries / "rnic"
    if mode is Mode.ATTACHED:
        # Its shard has to share a core with one of the programs, and so sleeps when idle.
        config = testbed.directory / "shared.toml"
        config.write_text(f'[dataplane]\ncores = [{testbed.server.core}]\nidle = "sleep"\n')
        testbed.start(testbed.server, [rnic, "run", config]).wait_until_ready()

    start_verbs_program(testbed, workload, mode, testbed.server, server)
    time.sleep(LISTEN_SECONDS)
    is_remote = mode in (Mode.EMBEDDED, Mode.HOST_NETWORK)
    client_host = testbed.client if is_remote else testbed.local_client
    return start_verbs_program(testbed, workload, mode, client_host, client).wait_for_success(
        workload.get_duration(testbed) + PROCESS_TIMEOUT_SECONDS
    )


@dataclass(frozen=True)
class Perftest:
    """Debian's perftest, with rdma_cm or with out-of-band connection (`ibv_modify_qp`).

    With rdma_cm, the target of a Read polls a CQ of perftest's side channel. Out of band it blocks
    on a socket, and makes no verbs call.
    """

    out_of_band: bool = False
    mode: Mode = Mode.EMBEDDED
    #: Whether it waits on a completion channel instead of polling.
    events: bool = False
    #: Whether it uses UD QPs instead of RC.
    datagrams: bool = False

    @property
    def name(self) -> str:
        flags = " -R" * (not self.out_of_band) + " -e" * self.events + " -c UD" * self.datagrams
        return f"perftest{flags} ({self.mode.value})"

    def _select_length_args(self, testbed: Testbed, workload: Workload) -> Command:
        """Select a duration or an iteration count.

        Only a count gives latency percentiles. A duration counts whole messages, which is too
        coarse for large ones.
        """
        is_private = self.mode in (Mode.PRIVATE, Mode.HOST_NETWORK)
        if is_private and not workload.ping_pong and workload.size < MIB:
            return ["-D", math.ceil(workload.get_duration(testbed))]
        round_trip, interval = (40, 5) if self.mode is Mode.ATTACHED else (4, 0.15)
        if self.events or self.mode is Mode.HOST_NETWORK:
            round_trip = 20
        microseconds_each = round_trip if workload.ping_pong else interval
        return ["-n", workload.estimate_iterations(testbed, microseconds_each)]

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        atomic = {"fetch-add": "FETCH_AND_ADD", "cmp-swap": "CMP_AND_SWAP"}.get(workload.op)
        program = (
            f"ib_{'atomic' if atomic else workload.op}_{'lat' if workload.ping_pong else 'bw'}"
        )
        common_args: list[object] = [program, "-F", "-p", testbed.port]
        common_args += self._select_length_args(testbed, workload)
        common_args += ["-e"] * self.events + ["-c", "UD"] * self.datagrams
        common_args += ["-A", atomic] if atomic else ["-s", workload.size]
        common_args += [] if workload.ping_pong else ["-t", workload.depth, "--noPeak"]
        common_args += ["-x", 0] if self.out_of_band else ["-R"]
        to = {
            Mode.EMBEDDED: testbed.server.rnic_address,
            Mode.HOST_NETWORK: testbed.server.kernel_address,
        }.get(self.mode, "127.0.0.1")
        client = [*common_args, testbed.server.kernel_address if self.out_of_band else to]
        return parsers.parse_perftest(
            _run_verbs_pair(testbed, workload, self.mode, common_args, client), workload
        )


@dataclass(frozen=True)
class FiPingpong:
    """libfabric's verbs provider."""

    name = "fi_pingpong over rnic"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        common_args = kernel.build_fi_pingpong_command(testbed, workload, "verbs", 3)
        client = [*common_args, testbed.server.kernel_address]
        return parsers.parse_fi_pingpong(
            _run_verbs_pair(testbed, workload, Mode.EMBEDDED, common_args, client)
        )


@dataclass(frozen=True)
class RawPort:
    """Raw frames: one for each message, or MTU-sized frames for a longer message."""

    settings: Settings = Settings()

    @property
    def name(self) -> str:
        return f"raw {self.settings.port}"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        self.settings.create_link(testbed, workload)
        program = testbed.binaries / "rnic-raw-port"
        server, client = (
            self.settings.write_config(testbed, host, workload) for host in testbed.hosts
        )
        server_role, client_role = ("echo", "ping") if workload.ping_pong else ("sink", "flood")
        testbed.start(testbed.server, [program, server, server_role]).wait_until_ready()
        frame, seconds = (
            min(max(workload.size, 64), workload.mtu + 14),
            workload.get_duration(testbed),
        )
        test = [client_role, "--size", frame, "--duration", f"{round(seconds * 1e3)}ms"]
        return parsers.parse_load(testbed.run_client([program, client, *test], seconds))
