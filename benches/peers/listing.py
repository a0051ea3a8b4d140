"""`rnic query connections`, run against an RNIC under load."""

import json
import time
from dataclasses import dataclass

from peers import parsers
from peers.model import Metric, Sample, Workload
from peers.rnic import TARGET_PORT, Settings
from peers.testbed import PROCESS_TIMEOUT_SECONDS, RunError, Testbed


@dataclass(frozen=True)
class Listing:
    """One core runs the generator and its target on one shard. The other may list connections."""

    is_querying: bool = True

    @property
    def name(self) -> str:
        return "rnic load, " + ("while listed" if self.is_querying else "left alone")

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        rnic, seconds = testbed.binaries / "rnic", workload.get_duration(testbed)
        config = Settings().write_config(testbed, testbed.server, workload, target=True)
        config.write_text(config.read_text() + '[management]\nallow = "192.0.2.0/24"\n')
        load: list[object] = [rnic, "load", config, "--json", "--to", f"127.0.0.1:{TARGET_PORT}"]
        # Both ends of each connection are listed.
        load += [
            "--idle-connections",
            workload.idle // 2,
            "--duration",
            f"{round(seconds * 1e3)}ms",
        ]
        generator = testbed.start(testbed.server, load, RNIC_LOG="rnic_load=debug")
        generator.wait_for_log("measuring")

        query: list[object] = [
            rnic,
            "query",
            Settings().write_config(testbed, testbed.client, workload),
            "--json",
        ]
        query += ["--to", testbed.server.rnic_address]

        def time_query(topic: str) -> tuple[float, str]:
            start_time = time.monotonic()
            text = testbed.run_client([*query, topic], 0)
            return time.monotonic() - start_time, text

        sample: Sample = {}
        if self.is_querying:
            (startup_time, _), (total_time, text) = time_query("node"), time_query("connections")
            if len(json.loads(text)) < workload.idle:
                raise RunError(f"the query listed fewer than {workload.idle} connections")
            sample[Metric.LISTING] = (total_time - startup_time) * 1e6 / workload.idle
        return sample | parsers.parse_load(
            generator.wait_for_success(seconds + PROCESS_TIMEOUT_SECONDS)
        )
