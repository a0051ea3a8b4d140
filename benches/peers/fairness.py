"""One rnic connection and one kernel connection through the same bottleneck."""

import math
from dataclasses import dataclass

from peers import parsers
from peers.model import Metric, Sample, Workload
from peers.rnic import TARGET_PORT
from peers.testbed import INTERFACE, PROCESS_TIMEOUT_SECONDS, Host, Testbed

BITS_PER_SECOND = 100_000_000
#: Both measurements omit this time, in which the flows start and converge.
WARMUP_SECONDS = 5


@dataclass(frozen=True)
class SharedBottleneck:
    """`rnic load` on af_packet and iperf3 with CUBIC, on the same two interfaces."""

    round_trip_ms: float
    queue_bytes: int

    name = "rnic load beside iperf3"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        testbed.configure_kernel_link(
            workload.mtu,
            delay_ms=self.round_trip_ms,
            bottleneck=(BITS_PER_SECOND, self.queue_bytes),
        )
        server, client, rnic = testbed.server, testbed.client, testbed.binaries / "rnic"
        iperf3 = ["iperf3", "-4", "-p", testbed.port]
        testbed.start(server, [rnic, "run", _write_config(testbed, server)]).wait_until_ready()
        testbed.start(server, [*iperf3, "-s"]).wait_for_listener(testbed.port)

        seconds = math.ceil(workload.get_duration(testbed))
        load = [rnic, "load", _write_config(testbed, client), "--json"]
        load += ["--to", f"{server.rnic_address}:{TARGET_PORT}"]
        load += ["--op", "write", "--size", "64KiB", "--depth", "32"]
        load += ["--warmup", f"{WARMUP_SECONDS}s", "--duration", f"{seconds}s"]
        iperf3 += ["-c", server.kernel_address, "-C", "cubic", "--json"]
        iperf3 += ["--omit", WARMUP_SECONDS, "-t", seconds]
        flows = [
            (testbed.start(client, load), parsers.parse_load),
            (testbed.start(client, iperf3), parsers.parse_iperf3),
        ]
        timeout = WARMUP_SECONDS + seconds + PROCESS_TIMEOUT_SECONDS
        ours, kernel = (
            parse(process.wait_for_success(timeout))[Metric.BANDWIDTH] for process, parse in flows
        )
        return {Metric.SHARE: 100 * ours / (ours + kernel), Metric.BANDWIDTH: ours + kernel}


def _write_config(testbed: Testbed, host: Host) -> str:
    """The shard sleeps when idle, so that the relay and iperf3 get their share of the cores."""
    lines = ["[port]", 'kind = "af_packet"', f'device = "{INTERFACE}"']
    lines += [f'address = "{host.rnic_address}/25"']
    lines += ["[target]", f"port = {TARGET_PORT}"] * (host == testbed.server)
    path = testbed.directory / f"{host.name}.toml"
    path.write_text("\n".join(lines) + "\n")
    return str(path)
