"""Key-value servers, and the programs of `benches/programs`. Only embedded ones are pinned."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from peers import parsers
from peers.model import Sample, Workload
from peers.rnic import Mode, start_verbs_program
from peers.testbed import PROCESS_TIMEOUT_SECONDS, Command, Process, RunError, Testbed


def _wait_for_output(testbed: Testbed, workload: Workload, process: Process) -> str:
    return process.wait_for_success(workload.get_duration(testbed) + PROCESS_TIMEOUT_SECONDS)


@dataclass(frozen=True)
class Connect:
    """One rdma_cm connection for each echoed Send."""

    name = "rdma_cm (private)"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        program = testbed.compile_program("cc", "connect", "-lrdmacm", "-libverbs")
        server = [program, testbed.port, workload.size]
        client = [*server, workload.get_duration(testbed)]
        host = testbed.server
        start_verbs_program(testbed, workload, Mode.PRIVATE, host, server).wait_until_ready()
        process = start_verbs_program(testbed, workload, Mode.PRIVATE, host, client)
        return parsers.parse_operation_count(_wait_for_output(testbed, workload, process))


@dataclass(frozen=True)
class Register:
    """`ibv_reg_mr` and `ibv_dereg_mr` of one page."""

    mode: Mode

    @property
    def name(self) -> str:
        return f"ibv_reg_mr ({self.mode.value})"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        program = testbed.compile_program("cc", "register", "-libverbs")
        command = [program, workload.get_duration(testbed)]
        process = start_verbs_program(testbed, workload, self.mode, testbed.server, command)
        return parsers.parse_operation_count(_wait_for_output(testbed, workload, process))


@dataclass(frozen=True)
class Mpi:
    """A program of `benches/programs` on Open MPI: UCX on a private RNIC, or TCP on loopback.

    A run fails unless that transport's counter shows a message for each rank and call.
    """

    program: str
    rank_count: int
    on_rnic: bool

    @property
    def name(self) -> str:
        return f"Open MPI ({'private' if self.on_rnic else 'TCP loopback'})"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        program = testbed.compile_program("mpicc.openmpi", self.program)
        prefix: Command = []
        parameters = {"orte_tmpdir_base": str(testbed.directory)}
        if self.on_rnic:
            prefix = [testbed.binaries / "rnic", "exec", "--"]
            # Keeps the private RNIC running after the ranks exit, for `rnic stat`.
            holder = [*prefix, "sh", "-c", "echo ready; exec sleep infinity"]
            testbed.start(testbed.unpinned, holder).wait_until_ready()
        else:
            parameters |= {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": "lo"}
        if self.rank_count > len(testbed.unpinned.cores):
            parameters["mpi_yield_when_idle"] = "1"
        command: list[object] = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
        command += ["--bind-to", "none", "-np", self.rank_count]
        command += [word for parameter in parameters.items() for word in ("--mca", *parameter)]
        command += [*prefix, program, workload.size, workload.get_duration(testbed)]

        count_before = self._count_messages(testbed, workload)
        text = _wait_for_output(testbed, workload, testbed.start(testbed.unpinned, command))
        message_count = self._count_messages(testbed, workload) - count_before
        expected = json.loads(text)["ops"] * self.rank_count
        if message_count < expected:
            raise RunError(f"the transport carried {message_count} messages; expected {expected}")
        return parsers.parse_operation_count(text)

    def _count_messages(self, testbed: Testbed, workload: Workload) -> int:
        """Return the RNIC's received bytes in units of `workload.size`, or TCP's segment count."""

        def run_program(*command: object) -> str:
            process = testbed.start(testbed.unpinned, command)
            return process.wait_for_success(PROCESS_TIMEOUT_SECONDS)

        if not self.on_rnic:
            return parsers.parse_tcp_segment_count(run_program("cat", "/proc/net/snmp"))
        text = run_program(testbed.binaries / "rnic", "stat", "--json")
        return parsers.parse_received_bytes(text) // workload.size


@dataclass(frozen=True)
class Valkey:
    """SETs and then GETs by `valkey-benchmark`. The server listens on one transport only."""

    #: Contains `valkey-server` and `valkey-benchmark`, built with BUILD_RDMA=yes.
    directory: Path
    on_rnic: bool

    @property
    def name(self) -> str:
        return f"Valkey ({'--rdma, private' if self.on_rnic else 'TCP loopback'})"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        server: list[object] = [self.directory / "valkey-server", "--save", ""]
        server += ["--dir", testbed.directory, "--protected-mode", "no"]
        client: list[object] = [self.directory / "valkey-benchmark", "--csv", "-t", "set,get"]
        client += ["-h", "127.0.0.1", "-p", testbed.port]
        client += ["-c", workload.connections, "-d", workload.size]
        seconds = math.ceil(workload.get_duration(testbed))
        # Without a warm-up, `--rdma --duration` sends nothing: the client makes its first write
        # before it sets its start time, and so finds that the duration has elapsed.
        client += ["--warmup", 1, "--duration", seconds]
        prefix: Command = []
        if self.on_rnic:
            prefix = [testbed.binaries / "rnic", "exec", "--"]
            server += ["--port", 0, "--rdma-bind", "127.0.0.1", "--rdma-port", testbed.port]
            client += ["--rdma"]
        else:
            server += ["--bind", "127.0.0.1", "--port", testbed.port]
        testbed.start(testbed.unpinned, [*prefix, *server]).wait_until_ready("Ready to accept")
        process = testbed.start(testbed.unpinned, [*prefix, *client])
        text = process.wait_for_success(2 * (1 + seconds) + PROCESS_TIMEOUT_SECONDS)
        return parsers.parse_valkey(text, workload)


@dataclass(frozen=True)
class KeyValueService:
    """The Rust API's `key_value_service` example, whose two sides have one thread each."""

    on_rnic: bool

    @property
    def name(self) -> str:
        return f"key_value_service ({'private' if self.on_rnic else 'tokio::net, loopback'})"

    def measure(self, testbed: Testbed, workload: Workload) -> Sample:
        program = testbed.binaries / "rnic-key-value-service"
        command: list[object] = [program, "--tcp"]
        if self.on_rnic:
            command = [testbed.binaries / "rnic", "exec", "--", program]
        command += [f"127.0.0.1:{testbed.port}"]
        testbed.start(testbed.unpinned, [*command, "serve"]).wait_until_ready("listening")
        command += ["load", "--clients", workload.connections, "--value-len", workload.size]
        command += ["--seconds", workload.get_duration(testbed)]
        process = testbed.start(testbed.unpinned, command)
        return parsers.parse_operation_count(_wait_for_output(testbed, workload, process))
