//! The scenario of one seed: connect, run a workload, inject one fault, and tear down.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rnic_protocol::{Params, QpChange, QpState, Request};
use rnic_queues::{Access, Opcode, QpId, RqProducer, SharedMemory, SrqId, Status};

use super::flow::{Flow, MAX_MESSAGE_LEN, split_into_sges};
use super::memory::Target;
use super::parameters::{self, choose_random};
use crate::{App, Cq, Network, Region, TestQp};

/// The number of receive buffers for each RQ or SRQ.
const RECEIVE_COUNT: usize = 4;
/// Exceeds every timeout of the RNIC.
const TIMEOUT: Duration = Duration::from_secs(300);
const STOP_DURATION: Duration = Duration::from_secs(600);

/// The result of one seed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// The number of work requests that succeeded.
    pub completed: u64,
    /// The number of flows (directions of a connection) in which a work request failed.
    pub failed_flows: usize,
    /// Whether the connections ran over shared rings, and not over TCP.
    pub uses_rings: bool,
    /// The name of the injected fault.
    pub fault: String,
    /// The virtual time at which the last work request completed.
    pub finished: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum InjectedFault {
    None,
    /// The receiving application stops posting receive WQEs, so the TCP window closes.
    Pause,
    ShortPartition,
    LongPartition,
    Restart,
    /// One application's process is stopped for `STOP_DURATION`. Only with local shards.
    Stop,
    /// One application's process is killed. Only with local shards.
    Kill,
    Disconnect,
    Abort,
    DestroyQp,
    Deregister,
    BadWrite,
}

/// One application, with the queues that its connections share.
struct Side {
    app: App,
    cq: Cq,
    srq: Option<(SrqId, RqProducer)>,
    buffers: Region,
    /// The `wr_id`s of the posted receive buffers.
    posted: BTreeSet<u64>,
    /// The `wr_id`s of the other buffers, each with the index of its QP, or `None` for the SRQ.
    free: Vec<(u64, Option<usize>)>,
    is_paused: bool,
    is_stopped: bool,
}

/// QPs `2n` and `2n + 1` are connected. Flow `n` holds the work requests of QP `n`, which is on
/// side `n % 2`.
struct Scenario {
    random: SmallRng,
    sides: [Side; 2],
    qps: Vec<Option<TestQp>>,
    flows: Vec<Flow>,
    qp_indices: BTreeMap<(usize, QpId), usize>,
    affected_connections: BTreeSet<usize>,
    mappings: Vec<Weak<SharedMemory>>,
}

/// Runs one seed.
///
/// # Panics
/// If the RNICs and the model disagree.
pub fn run(seed: u64) -> Summary {
    let (mut random, mut network) = (SmallRng::seed_from_u64(seed), Network::new(seed));
    let configs = parameters::generate_configs(&mut random);
    let hosts = configs.clone().map(|config| {
        let queues = choose_random(&mut random, &[1, config.dataplane.shards()]);
        network.add_host(config, queues)
    });
    let is_local = random.random_bool(0.3);
    let has_local_shard = [(); 2].map(|()| random.random_bool(if is_local { 0.85 } else { 0.1 }));
    let uses_rings = is_local && has_local_shard == [true; 2];
    let apps =
        [(0, 0), (1, usize::from(!is_local))].map(|(side, host)| match has_local_shard[side] {
            true => hosts[host].create_local_sibling(),
            false => hosts[host].create_sibling(),
        });
    let must_send_first = configs[0].mpa.revision == 1;
    let mut scenario = Scenario::new(random, apps);
    let family = scenario.random.random_range(0..2);
    let address = |host: usize| {
        configs[host]
            .port
            .as_ref()
            .expect("the configuration has a port")
            .address[family]
            .addr()
    };
    for host in 0..2 {
        *network.conditions_mut(host) = parameters::generate_conditions(&mut scenario.random);
    }
    scenario.sides[1].app.listen(7471);
    for _ in 0..choose_random(&mut scenario.random, &[1, 1, 2, 4]) {
        scenario.connect(
            &mut network,
            [address(0), address(usize::from(!is_local))],
            must_send_first,
        );
    }

    use InjectedFault::*;
    let all = [
        None,
        None,
        None,
        Pause,
        ShortPartition,
        LongPartition,
        Restart,
        Disconnect,
        Abort,
        DestroyQp,
        Deregister,
        BadWrite,
    ];
    let fault = match choose_random(&mut scenario.random, &all) {
        ShortPartition | LongPartition if uses_rings => Stop,
        Restart if uses_rings => Kill,
        Restart if is_local => None,
        fault => fault,
    };
    let fault_threshold = scenario
        .random
        .random_range(0..=scenario.flows[0].remaining);
    let is_fault_due = |scenario: &Scenario| {
        scenario.flows[0].completed >= fault_threshold || scenario.flows[0].is_done()
    };
    network
        .run_until(TIMEOUT, || {
            is_fault_due(scenario.run_applications()).then_some(())
        })
        .expect("the workload makes progress before the fault");
    scenario.inject_fault(&mut network, fault, &configs[1]);
    let is_done = network.run_until(TIMEOUT, || {
        scenario.run_applications().is_done().then_some(())
    });
    assert!(
        is_done.is_some(),
        "the workload stalled after the fault {fault:?}"
    );
    let finished = network.now();
    // A Write completes before the peer has placed it.
    network.run_until(Duration::from_secs(40), || {
        scenario.run_applications().is_delivered().then_some(())
    });

    let summary = Summary {
        completed: scenario.flows.iter().map(|flow| flow.completed).sum(),
        failed_flows: scenario.flows.iter().filter(|flow| flow.has_failed).count(),
        uses_rings,
        fault: format!("{fault:?}"),
        finished,
    };
    scenario.finish(&mut network, &hosts[..if fault == Restart { 1 } else { 2 }]);
    summary
}

impl Scenario {
    fn new(mut random: SmallRng, apps: [App; 2]) -> Self {
        let sides = apps.map(|app| {
            let srq = random
                .random_bool(0.3)
                .then(|| app.create_srq(RECEIVE_COUNT as u32));
            Side {
                cq: app.create_cq(256),
                free: srq
                    .iter()
                    .flat_map(|_| 0..RECEIVE_COUNT as u64)
                    .map(|id| (id, None))
                    .collect(),
                srq,
                buffers: app.create_mr(4 * RECEIVE_COUNT * MAX_MESSAGE_LEN, Access::LOCAL_WRITE),
                posted: BTreeSet::new(),
                is_paused: false,
                is_stopped: false,
                app,
            }
        });
        let mappings = sides
            .iter()
            .map(|side| Arc::downgrade(&side.app.heap))
            .collect();
        Self {
            random,
            sides,
            qps: Vec::new(),
            flows: Vec::new(),
            qp_indices: BTreeMap::new(),
            affected_connections: BTreeSet::new(),
            mappings,
        }
    }

    fn connect(&mut self, network: &mut Network, addresses: [IpAddr; 2], must_send_first: bool) {
        let qp = |side: &Side| {
            side.app
                .create_qp_with(&side.cq, |new| new.srq = side.srq.as_ref().map(|srq| srq.0))
        };
        let mut qps = self.sides.each_ref().map(qp);
        let (depth, out_of_band) = (
            choose_random(&mut self.random, &[1, 2, 16]),
            self.random.random_bool(0.25),
        );
        if out_of_band {
            for (own, other) in [(0, 1), (1, 0)] {
                let change = QpChange {
                    ird: Some(depth),
                    ord: Some(depth),
                    timeout: Some(20),
                    min_rnr_timer: Some(26),
                    ..QpChange::default()
                };
                qps[own].connect_out_of_band(addresses[other], qps[other].id, change);
                network.run_for(Duration::from_micros(choose_random(
                    &mut self.random,
                    &[0, 100, 1_000_000],
                )));
            }
        } else {
            let [active, passive] = &mut qps;
            let params = Params {
                ird: depth,
                ord: depth,
                ..Params::default()
            };
            // TCP's initial RTO is long, so a handshake with packet loss could exceed any timeout.
            let lossy = [0, 1].map(|host| std::mem::take(network.conditions_mut(host)));
            let to = SocketAddr::new(addresses[1], 7471);
            network
                .connect(active, passive, to, &params)
                .expect("the QPs connect");
            [*network.conditions_mut(0), *network.conditions_mut(1)] = lossy;
        }
        for (side, qp) in qps.into_iter().enumerate() {
            let (target, mapping) = Target::new(&self.sides[1 - side].app, MAX_MESSAGE_LEN);
            let count = self.random.random_range(u64::from(must_send_first)..40);
            self.mappings.push(Arc::downgrade(&mapping));
            self.flows
                .push(Flow::new(&qp.app, target, count, out_of_band));
            self.qp_indices.insert((side, qp.id), self.qps.len());
            let (own, first) = (&mut self.sides[side], self.qps.len() / 2 * RECEIVE_COUNT);
            if own.srq.is_none() {
                own.free.extend(
                    (first..first + RECEIVE_COUNT).map(|id| (id as u64, Some(self.qps.len()))),
                );
            }
            self.qps.push(Some(qp));
        }
    }

    /// Runs the applications between two network steps: polls the CQs, and posts work requests.
    fn run_applications(&mut self) -> &Self {
        for (number, side) in self.sides.iter_mut().enumerate() {
            if side.is_stopped {
                continue;
            }
            for completion in side.cq.drain() {
                let index = self.qp_indices[&(number, completion.qp)];
                let is_affected = self.affected_connections.contains(&(index / 2));
                let get_status = || self.qps[index].as_ref().map(TestQp::query_status);
                assert!(
                    completion.status == Status::Success || is_affected,
                    "{completion:?}: {:?}",
                    get_status()
                );
                if !matches!(
                    completion.opcode,
                    Opcode::Receive | Opcode::ReceiveImmediate
                ) {
                    self.flows[index].check_send_completion(&completion);
                    continue;
                }
                assert!(
                    side.posted.remove(&completion.wr_id),
                    "each receive WQE completes only once"
                );
                if completion.status == Status::Success {
                    self.flows[index ^ 1].check_receive_completion(&completion, |len| {
                        side.buffers
                            .read_bytes(completion.wr_id as usize * MAX_MESSAGE_LEN, len)
                    });
                }
                if completion.status == Status::Success || side.srq.is_some() {
                    side.free
                        .push((completion.wr_id, side.srq.is_none().then_some(index)));
                }
            }
            while !side.is_paused
                && let Some((id, owner)) = side.free.pop()
            {
                let sges = split_into_sges(
                    &mut self.random,
                    &side.buffers,
                    id as usize * MAX_MESSAGE_LEN,
                    MAX_MESSAGE_LEN,
                );
                match (
                    &mut side.srq,
                    owner.and_then(|index| self.qps[index].as_mut()),
                ) {
                    (Some((_, srq)), _) => srq
                        .post(
                            id,
                            &[side
                                .buffers
                                .make_sge(id as usize * MAX_MESSAGE_LEN, MAX_MESSAGE_LEN)],
                        )
                        .expect("the SRQ has a free slot"),
                    (None, Some(qp)) => qp.post_receive(id, &sges),
                    (None, None) => continue,
                }
                side.posted.insert(id);
            }
        }
        for (index, (flow, qp)) in self.flows.iter_mut().zip(&mut self.qps).enumerate() {
            if let Some(qp) = qp
                && !self.sides[index % 2].is_stopped
            {
                flow.fill_sq(&mut self.random, qp);
            }
        }
        self
    }

    fn is_done(&self) -> bool {
        self.flows.iter().all(Flow::is_done)
    }

    fn unaffected_flows(&self) -> impl Iterator<Item = &Flow> {
        let flows = self.flows.iter().enumerate();
        flows
            .filter(|(index, _)| !self.affected_connections.contains(&(index / 2)))
            .map(|(_, flow)| flow)
    }

    fn is_delivered(&self) -> bool {
        self.unaffected_flows().all(|flow| flow.messages.is_empty())
            && self
                .unaffected_flows()
                .all(|flow| flow.target.region.memory.to_vec() == flow.target.shadow)
    }

    fn run_for(&mut self, network: &mut Network, duration: Duration) {
        network.run_until(duration, || Some(self.run_applications()).and(None::<()>));
    }

    fn set_stopped(&mut self, side: usize, is_stopped: bool) {
        self.sides[side].is_stopped = is_stopped;
        self.sides[side].app.set_stopped(is_stopped);
    }

    fn kill_application(&mut self, side: usize) {
        self.run_applications();
        self.sides[side].app.close_session();
        self.sides[side].cq.drain();
        for index in (side..self.qps.len()).step_by(2) {
            self.qps[index] = None;
            self.flows[index].abandon();
        }
    }

    fn inject_fault(
        &mut self,
        network: &mut Network,
        fault: InjectedFault,
        config: &rnic_config::Config,
    ) {
        let index = self.random.random_range(0..self.qps.len());
        let qp = self.qps[index]
            .as_mut()
            .expect("no QP has been destroyed yet");
        match fault {
            InjectedFault::None
            | InjectedFault::Pause
            | InjectedFault::ShortPartition
            | InjectedFault::Stop => {}
            InjectedFault::LongPartition | InjectedFault::Restart | InjectedFault::Kill => {
                self.affected_connections.extend(0..self.flows.len() / 2)
            }
            _ => drop(self.affected_connections.insert(index / 2)),
        }
        let fail = Request::ModifyQp(
            qp.id,
            QpChange {
                state: Some(QpState::Error),
                ..QpChange::default()
            },
        );
        match fault {
            InjectedFault::None => {}
            InjectedFault::Pause => {
                self.sides[index % 2].is_paused = true;
                let pause = choose_random(&mut self.random, &[1, 50, 3000]);
                self.run_for(network, Duration::from_millis(pause));
                self.sides[index % 2].is_paused = false;
            }
            InjectedFault::ShortPartition | InjectedFault::LongPartition => {
                let before = std::mem::replace(&mut network.conditions_mut(index % 2).drop, 1.0);
                self.run_for(
                    network,
                    Duration::from_millis(if fault == InjectedFault::LongPartition {
                        60_000
                    } else {
                        300
                    }),
                );
                network.conditions_mut(index % 2).drop = before;
            }
            InjectedFault::Restart => {
                network.restart(1, config.clone());
                self.kill_application(1);
            }
            InjectedFault::Kill => self.kill_application(index % 2),
            InjectedFault::Stop => {
                self.set_stopped(index % 2, true);
                self.run_for(network, STOP_DURATION);
                self.set_stopped(index % 2, false);
            }
            // A QP that was connected out of band has no endpoint, so it is moved to the error
            // state.
            InjectedFault::Disconnect => drop(
                qp.app
                    .call(Request::Disconnect(qp.endpoint))
                    .or_else(|_| qp.app.call(fail)),
            ),
            InjectedFault::Abort => drop(
                qp.app
                    .call(Request::Abort(qp.endpoint))
                    .or_else(|_| qp.app.call(fail)),
            ),
            InjectedFault::DestroyQp => {
                qp.app.call_ok(Request::DestroyQp(qp.id));
                (self.qps[index], self.flows[index].remaining) = (None, 0);
                self.run_applications();
                self.flows[index].abandon();
            }
            InjectedFault::Deregister => self.flows[index ^ 1].target.deregister(&qp.app),
            InjectedFault::BadWrite => self.flows[index].post(&mut self.random, qp, true),
        }
    }

    fn finish(mut self, network: &mut Network, hosts: &[App]) {
        assert!(
            self.unaffected_flows().all(|flow| flow.messages.is_empty()),
            "a message was never delivered"
        );
        self.unaffected_flows()
            .for_each(|flow| flow.target.check(true));
        // Every receive WQE of the remaining QPs must be flushed.
        self.affected_connections.extend(0..self.flows.len());
        for qp in self.qps.iter().flatten() {
            qp.modify(QpState::Error, QpChange::default());
        }
        self.sides.iter_mut().for_each(|side| side.is_paused = true);
        self.run_applications();
        for (index, _) in self.qps.iter().enumerate().filter(|(_, qp)| qp.is_some()) {
            let (side, first) = (&self.sides[index % 2], (index / 2 * RECEIVE_COUNT) as u64);
            let has_unflushed = side
                .posted
                .range(first..first + RECEIVE_COUNT as u64)
                .next()
                .is_some();
            assert!(
                side.srq.is_some() || !has_unflushed,
                "a receive WQE was never flushed"
            );
        }
        self.sides.iter().for_each(|side| side.app.close_session());
        let is_empty = || {
            hosts
                .iter()
                .all(|host| host.count_connections() == 0)
                .then_some(())
        };
        network
            .run_until(TIMEOUT, is_empty)
            .expect("every connection closes");
        assert_eq!(
            hosts[0].get_statistics().shards[0].connections,
            0,
            "the control plane still has ends of local connections"
        );
        self.flows.iter().for_each(|flow| flow.target.check(false));
        let mappings = std::mem::take(&mut self.mappings);
        drop(self);
        assert!(
            mappings.iter().all(|it| it.strong_count() == 0),
            "an RNIC still holds an application's memory"
        );
    }
}
