"""Selects the baseline programs that support a workload."""

from dataclasses import replace

from peers.kernel import Iperf3, KernelTcp, Libfabric, Sockperf, Ucx
from peers.model import KIB, Implementation, Metric, Run, Workload

CONGESTION_CONTROLS = ("cubic", "bbr")


def make_runs(workload: Workload, *implementations: Implementation) -> tuple[Run, ...]:
    return tuple(Run(implementation, workload) for implementation in implementations)


def select_iperf3_runs(
    workload: Workload,
    *,
    offloads: bool,
    congestion_controls: tuple[str, ...] = CONGESTION_CONTROLS,
) -> tuple[Run, ...]:
    """iperf3 has no messages, so workloads that differ only in message shape share its runs."""
    stream = Workload(
        mtu=workload.mtu, loss=workload.loss, delay_ms=workload.delay_ms, seconds=workload.seconds
    )
    return make_runs(
        stream,
        *(Iperf3(offloads, congestion_control) for congestion_control in congestion_controls),
    )


def select_ucx_runs(workload: Workload, metric: Metric = Metric.MEDIAN) -> tuple[Run, ...]:
    """Select the one-sided test, if any, and the tag-matching test, which is often faster."""
    percentile = Metric.P99 if metric is Metric.P99 else Metric.MEDIAN
    atomic = {"fetch-add": "ucp_fadd", "cmp-swap": "ucp_cswap"}.get(workload.op)
    tests = [atomic or ("tag_lat" if workload.ping_pong else "tag_bw")]
    if workload.op == "read":
        tests.append("ucp_get")
    elif workload.op == "write" and not workload.ping_pong:
        tests.append("ucp_put_bw")
    plain = Workload(size=workload.size, depth=workload.depth, mtu=workload.mtu)
    return make_runs(plain, *(Ucx(test, percentile) for test in tests))


def select_peer_runs(workload: Workload, metric: Metric) -> tuple[Run, ...]:
    """Select every baseline that might be the fastest at `workload`."""
    if workload.connections > 1 or workload.reconnect:
        return make_runs(replace(workload, op="send"), KernelTcp())
    peers = select_ucx_runs(workload, metric)
    if workload.ping_pong and workload.op == "send":
        plain = Workload(size=workload.size, mtu=workload.mtu)
        peers += make_runs(plain, Libfabric()) * (metric is Metric.MEDIAN)
        peers += make_runs(plain, Sockperf()) * (workload.size in Sockperf.SIZES)
    elif not workload.ping_pong and workload.size >= 16 * KIB:
        peers += select_iperf3_runs(workload, offloads=False)
    return peers
