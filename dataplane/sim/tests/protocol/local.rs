//! Local connections, which run over shared rings between the applications' own shards.

mod faulty_peer;
mod killed_peer;
mod setup;
mod stopped_peer;

use std::net::SocketAddr;

use rnic_queues::RingEnd;

use crate::support::*;

/// A message of this length does not fit in a ring.
const LONG_LEN: usize = RingEnd::CAPACITY + 50_000;
const MILLISECOND: Duration = Duration::from_millis(1);
/// A network that takes more steps than this to run for any duration is busy-polling.
const MAX_STEP_COUNT: u32 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    RdmaCm,
    /// With rdma_cm, and a Send completes only once the peer has accepted it.
    Acknowledged,
    OutOfBand,
}

const MODES: [Mode; 3] = [Mode::RdmaCm, Mode::Acknowledged, Mode::OutOfBand];

/// One RNIC with three applications that have local shards. Each listens at `get_address(index)`.
struct Machine {
    network: Network,
    /// An application without a local shard, for inspection.
    owner: App,
    apps: [App; 3],
}

fn get_address(app_index: usize) -> SocketAddr {
    SocketAddr::new(make_address(1).ip(), 7471 + app_index as u16)
}

/// Moves `qp` to RTS, with an ACK timeout of 2 s and infinite RNR retries every 10 ms.
fn start_out_of_band(qp: &TestQp, remote: &TestQp) {
    let change = QpChange {
        ird: Some(4),
        ord: Some(4),
        timeout: Some(14),
        rnr_retry: Some(7),
        min_rnr_timer: Some(20),
        ..QpChange::default()
    };
    qp.connect_out_of_band(make_address(1).ip(), remote.id, change);
}

fn create_pattern_mr(app: &App, len: usize) -> Region {
    let region = app.create_mr(len, ALL_ACCESS);
    region.memory.write(0, &make_pattern(len));
    region
}

/// Returns the `wr_id` and status of each new completion.
fn drain_results(qp: &TestQp) -> Vec<(u64, Status)> {
    (qp.cq.drain().iter().map(|it| (it.wr_id, it.status))).collect()
}

fn take_failure(app: &App) -> Option<Failure> {
    app.take_event(|event| match event {
        AsyncEvent::Failed(_, failure) => Some(failure.clone()),
        _ => None,
    })
}

impl Machine {
    fn new() -> Self {
        let mut network = Network::new(1);
        let owner = network.add_host(rnic_sim::create_config(1, 1), 1);
        let apps = [0, 1, 2].map(|index| {
            let app = owner.create_local_sibling();
            app.listen(get_address(index).port());
            app
        });
        Self {
            network,
            owner,
            apps,
        }
    }

    #[track_caller]
    fn run_for(&mut self, duration: Duration) {
        let mut step_count = 0;
        let is_busy_polling = self.network.run_until(duration, || {
            step_count += 1;
            (step_count > MAX_STEP_COUNT).then_some(())
        });
        assert!(is_busy_polling.is_none(), "a shard does not sleep");
    }

    /// Connects a new QP of each of the applications `indices`. The first is the initiator.
    fn connect(&mut self, mode: Mode, indices: [usize; 2]) -> [TestQp; 2] {
        let mut qps = indices.map(|index| self.apps[index].create_qp());
        self.connect_qps(mode, &mut qps, indices[1]);
        qps
    }

    fn connect_qps(
        &mut self,
        mode: Mode,
        [active, passive]: &mut [TestQp; 2],
        passive_index: usize,
    ) {
        if mode == Mode::OutOfBand {
            start_out_of_band(active, passive);
            start_out_of_band(passive, active);
        } else {
            let params = Params {
                ird: 4,
                ord: 4,
                acknowledged: mode == Mode::Acknowledged,
                ..Params::default()
            };
            (self
                .network
                .connect(active, passive, get_address(passive_index), &params))
            .expect("the QPs connect");
        }
        self.run_for(MILLISECOND);
    }

    /// Asserts that a Send of `len` bytes arrives intact in each direction.
    #[track_caller]
    fn verify_sends(&mut self, qps: &mut [TestQp; 2], len: usize) {
        let regions = qps.each_mut().map(|qp| {
            let target = qp.app.create_mr(len, Access::LOCAL_WRITE);
            qp.post_receive(1, &[target.make_sge(0, len)]);
            (create_pattern_mr(&qp.app, len), target)
        });
        for (qp, (source, _)) in qps.iter_mut().zip(&regions) {
            qp.post(2, SendOp::Send, &[source.make_sge(0, len)]);
        }
        self.run_for(MILLISECOND);
        for (qp, (source, target)) in qps.iter().zip(regions) {
            let mut results = drain_results(qp);
            results.sort_by_key(|result| result.0);
            assert_eq!(
                results,
                [(1, Status::Success), (2, Status::Success)],
                "{:?}",
                qp.query_status()
            );
            assert!(target.memory.to_vec() == source.memory.to_vec());
        }
    }

    /// Asserts that both the shards and the control plane have `expected` ends of connections.
    #[track_caller]
    fn assert_end_count(&self, expected: usize) {
        let recorded_count = self.owner.get_statistics().shards[0].connections as usize;
        assert_eq!(
            [self.owner.count_connections(), recorded_count],
            [expected; 2]
        );
    }
}
