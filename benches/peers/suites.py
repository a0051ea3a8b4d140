"""The comparisons and their targets. Runs use memif and the defaults, unless a title differs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from peers.applications import Connect, KeyValueService, Mpi, Register, Valkey
from peers.fairness import SharedBottleneck
from peers.kernel import KernelTcp, Libfabric, Sockperf, Ucx, UcxTransport
from peers.listing import Listing
from peers.model import KIB, MIB, Comparison, Implementation, Metric, Run, Workload
from peers.peer_selection import (
    CONGESTION_CONTROLS,
    make_runs,
    select_iperf3_runs,
    select_peer_runs,
    select_ucx_runs,
)
from peers.rnic import (
    Attached,
    Drift,
    FiPingpong,
    Load,
    Local,
    Mode,
    Perftest,
    RawPort,
    SafeApi,
    Settings,
)

MEDIAN, P99, RATE, BANDWIDTH = Metric.MEDIAN, Metric.P99, Metric.RATE, Metric.BANDWIDTH

PING = Workload()
SMALL = Workload("write", 64, 128)
BULK = Workload("write", 64 * KIB, 16)
TRANSFERS = ("send", "write", "read")
MAX_MTU = 65000
LOAD = Load()
SMALL_TAGGED = make_runs(Workload(size=64, depth=128), Ucx("tag_bw"))
ON_VETH = (Load(Settings("af_xdp")), Load(Settings("af_packet")))

_NAMES = {
    "fetch-add": "FetchAdd",
    "cmp-swap": "CmpSwap",
    "write-imm": "Write with Immediate",
    "immediate": "Immediate Data",
}


@dataclass(frozen=True)
class SuiteOptions:
    #: The seed of the random sizes.
    seed: int
    #: The directory of Valkey's binaries. Without it, the Valkey comparisons are omitted.
    valkey_directory: Path | None = None


def describe_workload(workload: Workload) -> str:
    size = f"{workload.size:,} B"
    for unit, name in ((KIB, "KiB"), (MIB, "MiB")):
        size = f"{workload.size // unit} {name}" if workload.size % unit == 0 else size
    parts = [f"{size} {_NAMES.get(workload.op, workload.op.title())}"]
    parts += [f"depth {workload.depth}"] * (workload.depth > 1)
    parts += [f"{workload.connections:,} connections"] * (workload.connections > 1)
    parts += [f"MTU {workload.mtu}"] * (workload.mtu != 1500)
    parts += [f"{workload.loss:.1%} lost"] * bool(workload.loss)
    parts += [f"{workload.delay_ms} ms round trip"] * bool(workload.delay_ms)
    parts += [f"over {workload.working_set // MIB} MiB"] * bool(workload.working_set)
    parts += ["unaligned"] * bool(workload.offset)
    return ", ".join(parts)


def select_metric(workload: Workload) -> Metric:
    if workload.ping_pong and workload.connections == 1 and not workload.reconnect:
        return MEDIAN
    return BANDWIDTH if workload.size >= KIB else RATE


def make_comparison(
    workload: Workload,
    note: str,
    baselines: tuple[Run, ...],
    *,
    ours: tuple[Implementation, ...] = (LOAD,),
    metric: Metric | None = None,
    min_target: float | None = None,
    max_target: float | None = None,
) -> Comparison:
    metric = metric or select_metric(workload)
    title = f"{describe_workload(workload)}: {metric.label}" + f", {note}" * bool(note)
    return Comparison(title, metric, make_runs(workload, *ours), baselines, min_target, max_target)


def require_double(workload: Workload, ours: Implementation = LOAD, note: str = "") -> Comparison:
    """Build a comparison with the default target: twice as good as the best baseline."""
    return make_comparison(
        workload,
        note,
        select_peer_runs(workload, select_metric(workload)),
        ours=(ours,),
        min_target=2,
    )


def compare_with_raw_port(
    workload: Workload, port: str = "memif", max_target: float | None = None
) -> Comparison:
    settings = Settings(port)
    raw = make_runs(replace(workload, op="send"), RawPort(settings))
    return make_comparison(
        workload, f"vs. raw {port}", raw, ours=(Load(settings),), max_target=max_target
    )


def compare_with_load(
    workload: Workload, ours: Implementation, max_target: float | None
) -> Comparison:
    return make_comparison(
        workload, ours.name, make_runs(workload, LOAD), ours=(ours,), max_target=max_target
    )


def compare_with_local_ucx(
    workload: Workload,
    note: str,
    ours: Implementation,
    transport: UcxTransport = UcxTransport.LOOPBACK,
    min_target: float | None = None,
) -> Comparison:
    """Compare with UCX between two processes of one host.

    Its one-sided bandwidth tests are not used: on shared memory they access UCX's own shared
    segment, not a program's heap.
    """
    tests = ["tag_bw"]
    if workload.ping_pong:
        tests = ["tag_lat", *{"write": ["ucp_put_lat"], "read": ["ucp_get"]}.get(workload.op, [])]
    baselines = make_runs(
        replace(workload, op="send"), *(Ucx(test, transport=transport) for test in tests)
    )
    return make_comparison(workload, note, baselines, ours=(ours,), min_target=min_target)


def compare_private_perftest() -> list[Comparison]:
    polling = Perftest(mode=Mode.PRIVATE)
    passive, blocking = replace(polling, out_of_band=True), replace(polling, events=True)

    def compare_with_tcp(workload: Workload, min_target: float) -> Comparison:
        return compare_with_local_ucx(workload, "vs. TCP", polling, min_target=min_target)

    def compare_with_shared_memory(workload: Workload, min_target: float) -> Comparison:
        transport = UcxTransport.SHARED_MEMORY
        return compare_with_local_ucx(workload, "vs. shared memory", polling, transport, min_target)

    sockperf = make_runs(PING, Sockperf(blocking=True, loopback=True))
    datagrams = replace(passive, datagrams=True)
    comparisons = [
        compare_with_tcp(PING, 8),
        compare_with_shared_memory(PING, 0.5),
        *(
            compare_with_local_ucx(Workload(op), "passive target, vs. TCP", passive, min_target=5)
            for op in ("write", "read")
        ),
        make_comparison(PING, "completion channel", sockperf, ours=(blocking,), min_target=1.2),
        make_comparison(
            PING, "UD vs. RC", make_runs(PING, passive), ours=(datagrams,), max_target=1.2
        ),
        *(compare_with_tcp(replace(SMALL, op=op), 50) for op in ("send", "write")),
    ]
    for size, depth in ((4 * KIB, 128), (64 * KIB, 16), (MIB, 16), (64 * MIB, 2)):
        workloads = [Workload(op, size, depth) for op in TRANSFERS]
        comparisons += [compare_with_tcp(workload, 2) for workload in workloads]
        comparisons += [compare_with_shared_memory(workload, 0.8) for workload in workloads]
    return comparisons


def compare_private_programs() -> list[Comparison]:
    cycle = Workload(reconnect=True)
    return [
        Comparison(
            "Connect, one Send, close: rate",
            RATE,
            make_runs(cycle, Connect()),
            make_runs(cycle, KernelTcp(loopback=True)),
            max_target=3,
        ),
        Comparison(
            "Register and deregister a page: mean",
            Metric.MEAN,
            make_runs(PING, Register(Mode.PRIVATE)),
            make_runs(PING, Register(Mode.EMBEDDED)),
            max_target=3,
        ),
    ]


def compare_private_middleware() -> list[Comparison]:
    """UCX and Open MPI on a private RNIC, compared with their own TCP transports."""

    def compare_ucx(workload: Workload, test: str, min_target: float) -> Comparison:
        baselines = make_runs(workload, Ucx(test, transport=UcxTransport.LOOPBACK))
        ours = (Ucx(test, transport=UcxTransport.RNIC),)
        return make_comparison(workload, f"UCX {test}", baselines, ours=ours, min_target=min_target)

    def compare_mpi(program: str, size: int, rank_count: int, min_target: float) -> Comparison:
        workload = Workload(size=size)
        size_text = describe_workload(workload).removesuffix(" Send")
        return Comparison(
            f"MPI {program} of {size_text}, {rank_count} ranks on two cores: mean",
            Metric.MEAN,
            make_runs(workload, Mpi(program, rank_count, on_rnic=True)),
            make_runs(workload, Mpi(program, rank_count, on_rnic=False)),
            min_target=min_target,
        )

    return [
        compare_ucx(PING, "tag_lat", 5),
        *(compare_ucx(Workload("send", size, 16), "tag_bw", 2) for size in (64 * KIB, MIB)),
        *(
            compare_mpi(program, size, 2, min_target)
            for program in ("pingpong", "allreduce")
            for size, min_target in ((PING.size, 5), (MIB, 2))
        ),
        compare_mpi("allreduce", PING.size, 8, 1),
    ]


def compare_valkey(directory: Path) -> list[Comparison]:
    return [
        Comparison(
            f"Valkey SET and GET, {note}: rate",
            RATE,
            make_runs(workload, Valkey(directory, on_rnic=True)),
            make_runs(workload, Valkey(directory, on_rnic=False)),
            min_target=min_target,
        )
        for note, workload, min_target in (
            ("64 B values, 1 client", PING, 1.2),
            ("64 B values, 50 clients", Workload(connections=50), 2),
            ("64 KiB values, 50 clients", Workload(size=64 * KIB, connections=50), 2),
        )
    ]


def compare_key_value_service(client_count: int, min_target: float | None) -> Comparison:
    workload = Workload(connections=client_count)
    clients = f"{client_count:,} client" + "s" * (client_count > 1)
    return Comparison(
        f"Key-value service on tokio, 64 B values, {clients}: rate",
        RATE,
        make_runs(workload, KeyValueService(on_rnic=True)),
        make_runs(workload, KeyValueService(on_rnic=False)),
        min_target=min_target,
    )


def compare_async_api(workload: Workload) -> Comparison:
    return make_comparison(
        workload,
        "tokio vs. polling",
        make_runs(workload, SafeApi()),
        ours=(SafeApi(on_tokio=True),),
        metric=RATE,
        max_target=1.3,
    )


def compare_large_frames() -> list[Comparison]:
    """Compare with the faster of UCX and iperf3, which pass 64 KiB at a time over veth."""

    def compare_with_best_peer(workload: Workload, port: str, min_target: float) -> Comparison:
        peers = select_ucx_runs(workload) + select_iperf3_runs(workload, offloads=True)
        note = "virtio with TSO" * (port == "virtio")
        ours = (Load(Settings(port)),)
        return make_comparison(workload, note, peers, ours=ours, min_target=min_target)

    sizes = [Workload("write", size, 16) for size in (16 * KIB, 64 * KIB, MIB)]
    # The peers reuse one buffer, which favors them where the working set is large.
    uncached = [Workload("write", 64 * MIB, 2), replace(BULK, working_set=512 * MIB)]
    return [
        *(compare_with_best_peer(replace(w, mtu=MAX_MTU), "memif", 2) for w in sizes),
        *(compare_with_best_peer(w, "virtio", 2) for w in sizes),
        *(compare_with_best_peer(replace(w, mtu=MAX_MTU), "memif", 1.2) for w in uncached),
    ]


def compare_long_path() -> list[Comparison]:
    workload = Workload("write", MIB, 32, delay_ms=20, seconds=2)
    iperf3 = select_iperf3_runs(workload, offloads=True)
    return [
        make_comparison(workload, "", (), min_target=2),
        make_comparison(workload, "vs. kernel TCP", iperf3, min_target=1),
    ]


def compare_embedded(seed: int) -> list[Comparison]:
    transfers = [replace(BULK, op=op) for op in TRANSFERS]
    af_packet = (Load(Settings("af_packet")),)
    iperf3 = select_iperf3_runs(BULK, offloads=False)
    random = Random(seed)
    odd_ping = Workload(size=random.randrange(KIB, 16 * KIB))
    odd_bulk = replace(BULK, size=random.randrange(16 * KIB, 256 * KIB))
    return [
        make_comparison(PING, "", select_peer_runs(PING, MEDIAN), min_target=6),
        compare_with_raw_port(PING, max_target=2.5),
        make_comparison(SMALL, "", SMALL_TAGGED, min_target=100),
        *(make_comparison(w, "vs. iperf3", iperf3, min_target=6) for w in transfers),
        *(
            make_comparison(w, "", select_ucx_runs(w), min_target=2)
            for w in (*transfers, Workload("send", MIB, 16))
        ),
        *compare_large_frames(),
        *compare_long_path(),
        *(require_double(w, Perftest(), "perftest") for w in (PING, BULK, odd_bulk)),
        require_double(odd_bulk, SafeApi(), "Rust API"),
        compare_async_api(SMALL),
        require_double(odd_ping, FiPingpong(), "fi_pingpong"),
        make_comparison(
            PING,
            "perftest, completion channel",
            make_runs(PING, Sockperf(blocking=True)),
            ours=(Perftest(events=True),),
            min_target=1.2,
        ),
        *(
            make_comparison(w, "af_packet", select_ucx_runs(w), ours=af_packet, min_target=target)
            for w, target in ((PING, 1), (BULK, 1.5))
        ),
    ]


def compare_host_network() -> list[Comparison]:
    """perftest on the kernel's TCP, over the same veth as its baselines. CRC is on."""
    ours = (Perftest(mode=Mode.HOST_NETWORK),)
    transfers = [Workload(op, size, 16) for size in (64 * KIB, MIB) for op in TRANSFERS]
    return [
        make_comparison(PING, "", make_runs(PING, Sockperf()), ours=ours, max_target=1.15),
        make_comparison(SMALL, "", SMALL_TAGGED, ours=ours, min_target=10),
        *(make_comparison(w, "", select_ucx_runs(w), ours=ours, min_target=1) for w in transfers),
    ]


def headline(options: SuiteOptions) -> list[Comparison]:
    """The tables of docs/performance.md: one for each way of running rnic."""
    attached_programs: dict[str, Implementation] = {
        "perftest": Perftest(mode=Mode.ATTACHED),
        "rnic load": Attached(),
    }
    tables = {
        "Private RNIC": [
            *compare_private_perftest(),
            *compare_private_programs(),
            *compare_private_middleware(),
            compare_key_value_service(1000, 2),
            *(compare_valkey(options.valkey_directory) if options.valkey_directory else []),
        ],
        "Attached": [
            compare_with_local_ucx(workload, note, ours)
            for note, ours in attached_programs.items()
            for workload in (PING, SMALL, BULK)
        ],
        "Host network": compare_host_network(),
        "Embedded": compare_embedded(options.seed),
    }
    return [replace(row, table=table) for table, rows in tables.items() for row in rows]


def floor(_: SuiteOptions) -> list[Comparison]:
    """The three metrics that must never regress. Half a minute."""
    return [
        make_comparison(PING, "vs. sockperf", make_runs(PING, Sockperf()), min_target=4),
        make_comparison(SMALL, "vs. UCX", SMALL_TAGGED, min_target=25),
        make_comparison(
            BULK, "without offloads", select_iperf3_runs(BULK, offloads=False), min_target=2
        ),
    ]


def verbs(_: SuiteOptions) -> list[Comparison]:
    """Unmodified perftest and fi_pingpong, with and without rdma_cm."""
    workloads = [replace(base, op=op) for base in (PING, BULK) for op in TRANSFERS] + [SMALL]
    out_of_band = (Perftest(out_of_band=True),)
    return [
        *(compare_with_load(workload, Perftest(), 1.2) for workload in workloads),
        make_comparison(
            PING, "fi_pingpong", make_runs(PING, Libfabric()), ours=(FiPingpong(),), min_target=3
        ),
        *(
            make_comparison(
                w,
                "perftest, out of band",
                make_runs(w, Perftest()),
                ours=out_of_band,
                max_target=1.2,
            )
            for w in workloads
        ),
    ]


def scale(_: SuiteOptions) -> list[Comparison]:
    """Many connections, idle and busy, and short-lived ones."""
    busy, cycle = Workload(connections=1000), Workload(reconnect=True)
    with_idle, bulk = Workload(idle=50_000), Workload(bulk=True)
    bulk_baselines = make_runs(
        bulk,
        *(
            KernelTcp(congestion_control=congestion_control)
            for congestion_control in CONGESTION_CONTROLS
        ),
    )
    return [
        make_comparison(
            with_idle, "with 50,000 idle connections", make_runs(PING, LOAD), max_target=1.2
        ),
        make_comparison(busy, "", select_peer_runs(busy, RATE), min_target=5),
        make_comparison(
            cycle, "each on a new connection", select_peer_runs(cycle, RATE), min_target=2
        ),
        make_comparison(bulk, "during a bulk stream", bulk_baselines, metric=P99, min_target=2),
    ]


def memory(_: SuiteOptions) -> list[Comparison]:
    """The target's RSS. Slow, and one round is enough."""
    idle, used = Workload(idle=100_000), Workload(idle=100_000, exercise_idle=True)
    cycles = make_runs(Workload(reconnect=True, seconds=60), Drift())
    return [
        Comparison(
            "100,000 idle connections", Metric.RESIDENT, make_runs(idle, LOAD), max_target=16
        ),
        Comparison(
            "The same, after 1 MiB each way", Metric.RESIDENT, make_runs(used, LOAD), max_target=16
        ),
        Comparison(
            "A million connections in sequence: RSS growth per connection",
            Metric.DRIFT,
            cycles,
            max_target=1,
        ),
    ]


def loss(_: SuiteOptions) -> list[Comparison]:
    """Frames lost in both directions: by [faults] for rnic, by nftables for the kernel."""
    comparisons = [
        make_comparison(
            workload,
            f"vs. {c}",
            select_iperf3_runs(workload, offloads=False, congestion_controls=(c,)),
            min_target=ratio,
        )
        for workload in (replace(BULK, loss=loss_rate, seconds=1) for loss_rate in (0.001, 0.01))
        for c, ratio in (("cubic", 2), ("bbr", 1))
    ]
    # The kernel stalls for 200 ms once in 50 round trips, and needs time to make enough of them.
    ours, kernel_workload = Workload(loss=0.01), Workload(loss=0.01, seconds=3)
    return [
        *comparisons,
        make_comparison(
            ours, "", make_runs(kernel_workload, KernelTcp()), metric=Metric.P999, min_target=20
        ),
    ]


def fairness(_: SuiteOptions) -> list[Comparison]:
    """rnic's share of a 100 Mb/s bottleneck beside one flow of the kernel's CUBIC."""
    return [
        Comparison(
            f"{round_trip_ms:g} ms round trip, {queue_kib} KiB queue",
            Metric.SHARE,
            make_runs(Workload(seconds=30), SharedBottleneck(round_trip_ms, queue_kib * KIB)),
            min_target=33.3,
            max_target=66.7,
        )
        for round_trip_ms in (0.1, 20)
        for queue_kib in (64, 256)
    ]


def attached(_: SuiteOptions) -> list[Comparison]:
    """An application in another process, whose shard also runs the target."""
    ours, note = (Attached(),), "attached vs. embedded"
    comparisons = [
        make_comparison(PING, "attached vs. a bare ring", make_runs(PING, RawPort()), ours=ours),
        *(
            make_comparison(workload, note, make_runs(workload, Local()), ours=ours)
            for workload in (PING, SMALL)
        ),
        make_comparison(BULK, note, make_runs(BULK, Local()), ours=ours, max_target=1.25),
    ]
    heap = (Attached("heap"),)
    workloads = (PING, Workload(size=4 * KIB), BULK)
    return comparisons + [
        make_comparison(w, "heap memory", make_runs(w, Attached()), ours=heap) for w in workloads
    ]


def management(_: SuiteOptions) -> list[Comparison]:
    """Listing connections over the data network, and its effect on the data path."""
    few, many = (Workload(idle=count, seconds=3) for count in (2_000, 10_000))
    listed, alone = make_runs(many, Listing()), make_runs(many, Listing(is_querying=False))
    return [
        Comparison(
            "Listing 10,000 connections, vs. 2,000",
            Metric.LISTING,
            listed,
            make_runs(few, Listing()),
        ),
        Comparison(
            "64 B Send: p99, while 10,000 are listed", Metric.P99, listed, alone, max_target=1.1
        ),
    ]


def operations(_: SuiteOptions) -> list[Comparison]:
    """Each operation, and markers and shared receive queues."""
    eight = [Workload(op, 8) for op in ("fetch-add", "cmp-swap", "immediate")]
    workloads = [Workload(op) for op in ("write", "read", "write-imm")] + eight
    workloads += [replace(w, depth=128) for w in [*workloads, PING] if w.op != "write"]
    workloads += [replace(BULK, op=op) for op in ("send", "write-imm")]
    comparisons = [require_double(workload) for workload in workloads]
    comparisons += [
        make_comparison(PING, "", select_peer_runs(PING, P99), metric=P99, min_target=6)
    ]
    marked, shared = Load(Settings(markers=True)), Load(Settings(shared_receives=True))
    comparisons += [require_double(workload, marked, "markers") for workload in (PING, SMALL, BULK)]
    sends = [replace(workload, op="send") for workload in (PING, SMALL, BULK)]
    return comparisons + [
        require_double(workload, shared, "shared receive queue") for workload in sends
    ]


def sizes(options: SuiteOptions) -> list[Comparison]:
    """From 1 byte to 64 MiB, odd and unaligned sizes, and a working set beyond the caches."""
    random = Random(options.seed)
    odd = [random.randrange(low, 4 * low) | 1 for low in (100, 2 * KIB, 100 * KIB)]
    workloads = [Workload(size=size) for size in (1, KIB, 16 * KIB, MIB)]
    for op in TRANSFERS:
        workloads += [Workload(op, size, 16) for size in (1, KIB, 16 * KIB, MIB)]
        workloads += [Workload(op, 64 * MIB, 2)]
        workloads += [Workload(op, size, 16, offset=random.randrange(1, 64, 2)) for size in odd]
    # The peers reuse one buffer here, which favors them.
    return [
        require_double(workload) for workload in [*workloads, replace(BULK, working_set=512 * MIB)]
    ]


def depths(_: SuiteOptions) -> list[Comparison]:
    """Depth 2 to 128, and 10 to 10,000 connections."""
    workloads = [replace(w, depth=depth) for w in (SMALL, BULK) for depth in (2, 8, 32)]
    workloads += [replace(BULK, depth=128)]
    return [
        require_double(workload)
        for workload in workloads + [Workload(connections=n) for n in (10, 100, 10_000)]
    ]


def ports(_: SuiteOptions) -> list[Comparison]:
    """Each port type against its raw frame rate, jumbo frames, startup and registration."""
    jumbo = [replace(BULK, op=op, mtu=9000) for op in TRANSFERS]
    max_mtu = replace(BULK, mtu=MAX_MTU)
    offloaded = select_iperf3_runs(BULK, offloads=True) + select_iperf3_runs(max_mtu, offloads=True)
    return [
        compare_with_raw_port(PING, max_target=2.5),
        compare_with_raw_port(BULK),
        make_comparison(max_mtu, "", offloaded, min_target=2),
        make_comparison(PING, "on veth", select_ucx_runs(PING), ours=ON_VETH, min_target=1),
        make_comparison(SMALL, "on veth", SMALL_TAGGED, ours=ON_VETH, min_target=10),
        make_comparison(BULK, "on veth", select_ucx_runs(BULK), ours=ON_VETH, min_target=1),
        *(
            compare_with_raw_port(workload, kind)
            for kind in ("af_xdp", "af_packet")
            for workload in (PING, BULK)
        ),
        *(require_double(workload) for workload in jumbo),
        *(compare_with_raw_port(replace(BULK, mtu=9000), kind) for kind in ("memif", "af_packet")),
        Comparison("From `rnic run` to ready", Metric.STARTUP, make_runs(PING, LOAD)),
        Comparison(
            "Registering the buffers of 64 KiB Writes", Metric.REGISTRATION, make_runs(BULK, LOAD)
        ),
    ]


def interfaces(_: SuiteOptions) -> list[Comparison]:
    """The Rust API and the verbs library against the best baselines, embedded and attached."""
    workloads = [replace(base, op=op) for base in (PING, SMALL, BULK) for op in TRANSFERS]
    safe = [require_double(workload, SafeApi(), "Rust API") for workload in workloads]
    workloads += [Workload("fetch-add", 8), Workload("cmp-swap", 8, 128)]
    shared = Perftest(mode=Mode.ATTACHED)
    return [
        *safe,
        *(compare_async_api(workload) for workload in (PING, replace(SMALL, op="send"))),
        compare_key_value_service(1, None),
        *(require_double(workload, Perftest(), "perftest") for workload in workloads),
        *(
            require_double(Workload(size=size), FiPingpong(), "fi_pingpong")
            for size in (KIB, 64 * KIB)
        ),
        *(require_double(workload, shared, "perftest, attached") for workload in (SMALL, BULK)),
    ]


SUITES: dict[str, Callable[[SuiteOptions], list[Comparison]]] = {
    suite.__name__: suite
    for suite in (
        *(headline, floor, verbs, scale, memory, loss, fairness, attached, management),
        *(operations, sizes, depths, ports, interfaces),
    )
}
