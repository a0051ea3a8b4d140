"""The baselines: programs on the kernel's TCP over veth or loopback, and UCX on shared memory."""

import math
from dataclasses import dataclass
from enum import Enum

from peers import parsers
from peers.model import DELAY_WARMUP_SECONDS, Metric, Sample, Workload
from peers.testbed import INTERFACE, PROCESS_TIMEOUT_SECONDS, Command, Host, Testbed


def _run_pair(
    testbed: Testbed,
    workload: Workload,
    server: Command,
    client: Command,
    hosts: tuple[Host, Host] | None = None,
) -> str:
    server_host, client_host = hosts or testbed.hosts
    testbed.start(server_host, server).wait_for_listener(testbed.port)
    timeout = workload.get_duration(testbed) + PROCESS_TIMEOUT_SECONDS
    return testbed.start(client_host, client).wait_for_success(timeout)


def _describe_offloads(on: bool) -> str:
    return f"offloads {'on' if on else 'off'}"


@dataclass(frozen=True)
class Sockperf:
    """Round trips on a socket, which is busy-polled unless `blocking` is set."""

    blocking: bool = False
    #: Whether both ends run unpinned on one host, as the programs of a private RNIC do.
    loopback: bool = False
    SIZES = range(14, 65508)

    @property
    def name(self) -> str:
        return "blocking " * self.blocking + "sockperf" + " (TCP loopback)" * self.loopback

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        hosts, address = (testbed.unpinned, testbed.unpinned), "127.0.0.1"
        if not self.loopback:
            testbed.configure_kernel_link(workload.mtu)
            hosts, address = testbed.hosts, testbed.server.kernel_address
        common_args = ["--tcp", "-i", address, "-p", testbed.port]
        common_args += ["--nonblocked"] * (not self.blocking)
        test = ["-m", workload.size, "-t", math.ceil(workload.get_duration(testbed)), "--full-rtt"]
        return parsers.parse_sockperf(
            _run_pair(
                testbed,
                workload,
                ["sockperf", "sr", *common_args],
                ["sockperf", "pp", *common_args, *test],
                hosts,
            )
        )


@dataclass(frozen=True)
class Iperf3:
    """Throughput of one TCP stream."""

    offloads: bool
    congestion_control: str

    @property
    def name(self) -> str:
        return f"iperf3 ({self.congestion_control}, {_describe_offloads(self.offloads)})"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        testbed.configure_kernel_link(
            workload.mtu,
            offloads=self.offloads,
            loss=workload.loss,
            delay_ms=workload.delay_ms,
            congestion_control=self.congestion_control,
        )
        common_args = ["iperf3", "-4", "-p", testbed.port]
        test = [
            "-C",
            self.congestion_control,
            "-t",
            math.ceil(workload.get_duration(testbed)),
            "--json",
            *["--omit", DELAY_WARMUP_SECONDS] * bool(workload.delay_ms),
        ]
        return parsers.parse_iperf3(
            _run_pair(
                testbed,
                workload,
                [*common_args, "-s"],
                [*common_args, "-c", testbed.server.kernel_address, *test],
            )
        )


class UcxTransport(Enum):
    """A suffix for the name, and the environment that selects the transport."""

    VETH = ("", {"UCX_TLS": "tcp", "UCX_NET_DEVICES": INTERFACE})
    LOOPBACK = (" (TCP loopback)", {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"})
    SHARED_MEMORY = (" (shared memory)", {"UCX_TLS": "sm"})
    #: Under `rnic exec`. UCX has no other transport to fall back to.
    RNIC = (" (private)", {"UCX_TLS": "rc_verbs,ud_verbs"})

    def __init__(self, suffix: str, environment: dict[str, str]) -> None:
        self.suffix = suffix
        self.environment = environment


@dataclass(frozen=True)
class Ucx:
    """One test of `ucx_perftest`, which reports one percentile at a time."""

    test: str
    percentile: Metric = Metric.MEDIAN
    transport: UcxTransport = UcxTransport.VETH

    @property
    def name(self) -> str:
        return f"UCX {self.test}{self.transport.suffix}"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        client, address = testbed.local_client, "127.0.0.1"
        if self.transport is UcxTransport.VETH:
            testbed.configure_kernel_link(workload.mtu)
            client, address = testbed.client, testbed.server.kernel_address
        estimates = {UcxTransport.SHARED_MEMORY: 0.5, UcxTransport.RNIC: 1}
        microseconds_each = estimates.get(self.transport, 4)
        count = workload.estimate_iterations(testbed, microseconds_each * (1 + workload.ping_pong))
        common_args: list[object] = ["ucx_perftest", "-p", testbed.port]
        server = testbed.server
        if self.transport is UcxTransport.RNIC:
            common_args = [testbed.binaries / "rnic", "exec", "--", *common_args]
            # A private RNIC's programs are not pinned.
            server = client = testbed.unpinned
        test = ["-t", self.test, "-s", workload.size, "-O", workload.depth, "-n", count]
        test += ["-w", count // 10 + 1, "-R", 99 if self.percentile is Metric.P99 else 50]
        environment = self.transport.environment
        testbed.start(server, common_args, **environment).wait_for_listener(testbed.port)
        process = testbed.start(client, [*common_args, address, *test, "-f", "-v"], **environment)
        text = process.wait_for_success(workload.get_duration(testbed) + PROCESS_TIMEOUT_SECONDS)
        return parsers.parse_ucx(text, workload, self.test, self.percentile)


def build_fi_pingpong_command(
    testbed: Testbed, workload: Workload, provider: str, microseconds_each: float
) -> Command:
    """Return the server's command. The client appends the server's kernel address."""
    count = workload.estimate_iterations(testbed, microseconds_each)
    return ["fi_pingpong", "-p", provider, "-e", "msg", "-S", workload.size, "-I", count]


@dataclass(frozen=True)
class Libfabric:
    """Round trips on the TCP provider's FI_EP_MSG endpoints, its fastest type."""

    name = "libfabric on TCP"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        testbed.configure_kernel_link(workload.mtu)
        common_args = build_fi_pingpong_command(testbed, workload, "tcp", 8)
        client = [*common_args, "-P", testbed.port, testbed.server.kernel_address]
        return parsers.parse_fi_pingpong(
            _run_pair(testbed, workload, [*common_args, "-B", testbed.port], client)
        )


@dataclass(frozen=True)
class KernelTcp:
    """`benches/kernel-tcp`: echoes on epoll."""

    offloads: bool = True
    congestion_control: str = "cubic"
    #: Whether both ends run on one host. The other fields then have no effect.
    loopback: bool = False

    @property
    def name(self) -> str:
        if self.loopback:
            return "kernel TCP with epoll (loopback)"
        offloads = _describe_offloads(self.offloads)
        return f"kernel TCP with epoll ({self.congestion_control}, {offloads})"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        hosts, server_address = (testbed.server, testbed.local_client), "127.0.0.1"
        if not self.loopback:
            testbed.configure_kernel_link(
                workload.mtu,
                offloads=self.offloads,
                loss=workload.loss,
                congestion_control=self.congestion_control,
            )
            hosts, server_address = testbed.hosts, testbed.server.kernel_address
        program, address = testbed.binaries / "kernel-tcp", f"{server_address}:{testbed.port}"
        client = [program, "load", address, "--size", workload.size]
        client += ["--connections", workload.connections]
        client += ["--milliseconds", round(workload.get_duration(testbed) * 1e3)]
        client += ["--reconnect"] * workload.reconnect + ["--bulk"] * workload.bulk
        return parsers.parse_load(
            _run_pair(testbed, workload, [program, "serve", address], client, hosts)
        )
