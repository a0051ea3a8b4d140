//! One simulated RNIC, whose shards and control plane are polled when their threads would run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rnic_config::Config;
use rnic_control::{CallStatus, ControlPlane};
use rnic_link::testing::{self, Wire};
use rnic_protocol::{Reply, Request, Result};
use rnic_queues::{AppId, Wake};
use rnic_shard::{Shard, TcpNetwork};

use crate::local_shard::{LocalShard, PeerWakeups};
use crate::wake_flag::WakeFlag;

pub(crate) struct Host {
    pub config: Config,
    pub plane: ControlPlane,
    pub now: Duration,
    /// Each shard, with a flag that is set while it is awake.
    pub shards: Vec<(Shard, Arc<WakeFlag>)>,
    pub wires: Vec<Wire>,
    pub local_shards: BTreeMap<AppId, LocalShard>,
    pub peer_wakeups: PeerWakeups,
    control_wakeup: Arc<WakeFlag>,
    /// Whether a control call may have queued frames or set timers since the last poll.
    was_called: bool,
}

impl Host {
    pub fn new(config: Config, mac: [u8; 6], queue_count: usize, seed: u64, now: Duration) -> Self {
        let (mut random, control_wakeup) =
            (StdRng::seed_from_u64(seed), Arc::<WakeFlag>::default());
        let (port, wires) = testing::create_port(mac, queue_count);
        let links = rnic_link::create_links(
            &rnic_control::to_link_params(&config),
            Some(port),
            random.random(),
        );
        let shard = |(index, link)| {
            let awake = WakeFlag::new_awake();
            let (shard, handle) = Shard::new(
                index,
                rnic_control::to_shard_params(&config),
                TcpNetwork::new(
                    link,
                    true,
                    &rnic_control::to_tcp_params(&config),
                    random.random(),
                ),
                awake.clone(),
                control_wakeup.clone(),
            );
            ((shard, awake), handle)
        };
        let (shards, handles) = (0..).zip(links).map(shard).unzip();
        let plane = ControlPlane::new(
            &config,
            mac,
            handles,
            SystemTime::UNIX_EPOCH,
            random.random(),
        );
        Self {
            config,
            plane,
            now,
            shards,
            wires,
            local_shards: BTreeMap::new(),
            peer_wakeups: PeerWakeups::default(),
            control_wakeup,
            was_called: false,
        }
    }

    /// Polls each shard that is awake or has an expired timer, and then the control plane likewise.
    pub fn poll(&mut self) {
        let now = self.now;
        self.was_called = false;
        for (shard, awake) in &mut self.shards {
            awake.poll_shard(shard, now);
        }
        self.local_shards
            .values_mut()
            .for_each(|shard| shard.poll(now));
        self.deliver_local_events();
        if self.control_wakeup.take()
            || self
                .plane
                .deadline()
                .is_some_and(|deadline| deadline <= now)
        {
            self.plane.poll(now);
        }
    }

    pub fn deliver_local_events(&mut self) {
        for (&app, shard) in &mut self.local_shards {
            for event in shard.take_events() {
                self.plane.set_time(self.now);
                self.plane.handle_local_event(app, event);
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        self.was_called
            || self.shards.iter().any(|(_, awake)| awake.is_set())
            || self.local_shards.values().any(LocalShard::is_busy)
    }

    pub fn deadline(&self) -> Option<Duration> {
        let shards = self.shards.iter().filter_map(|(shard, _)| shard.deadline());
        let local_shards = self.local_shards.values().filter_map(LocalShard::deadline);
        shards
            .chain(local_shards)
            .chain(self.plane.deadline())
            .min()
    }

    /// Receives `frame` on an RX queue chosen by a hash of its TCP ports, as RSS does. That is
    /// often not the queue of the shard that owns the connection.
    pub fn inject(&self, frame: &[u8]) {
        let is_v4 = frame.get(12) == Some(&0x08);
        let ports = frame
            .get(if is_v4 { 34..38 } else { 54..58 })
            .unwrap_or_default();
        let queue = ports.iter().map(|&byte| usize::from(byte)).sum::<usize>() % self.wires.len();
        self.wires[queue].inject(frame);
        self.shards[queue].1.wake();
    }

    /// Executes a request of `app`, with its effects on that application's local shard.
    pub fn execute_request(&mut self, app: AppId, request: Request) -> Result<Reply> {
        if let Some(shard) = self.local_shards.get_mut(&app) {
            shard.prepare_call(self.now, &request);
        }
        self.deliver_local_events();
        let result = self.call(|plane| plane.call(app, request.clone()));
        if let Some(shard) = self.local_shards.get_mut(&app) {
            shard.finish_call(self.now, &request, result.as_ref().ok());
        }
        self.deliver_local_events();
        result
    }

    /// Runs a control call to completion, without advancing the clock.
    pub fn call(
        &mut self,
        start: impl FnOnce(&mut ControlPlane) -> Result<CallStatus>,
    ) -> Result<Reply> {
        self.plane.set_time(self.now);
        let mut status = start(&mut self.plane)?;
        for _ in 0..1_000_000 {
            match status {
                CallStatus::Ready(reply) => {
                    self.was_called = true;
                    return Ok(reply);
                }
                CallStatus::Waiting(wait) => {
                    self.poll();
                    status = self.plane.resume(wait);
                }
            }
        }
        panic!("a control call did not complete within 1,000,000 poll iterations");
    }
}
