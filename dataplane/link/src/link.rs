//! One shard's link: polls each source of frames in a fixed order.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::addresses::Addresses;
use crate::capture::Capture;
use crate::counters::Counters;
use crate::device::{BURST_SIZE, DeviceRx, Port, RxChecksum};
use crate::egress::{Egress, PortQueue};
use crate::exception_path::{self, ExceptionPath};
use crate::faults::FaultInjector;
use crate::gro::Coalescer;
use crate::handoff::{HandoffAction, ShardHandoff, SharedState};
use crate::params::LinkParams;
use crate::receive::{self, Origin, Packet};
use crate::steering::Steering;
use crate::transmitter::Transmitter;

/// The interval at which a running shard polls the link state.
const LINK_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The interval at which a running shard polls an idle kernel tap. Each poll costs a system call.
const TAP_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Creates `params.shard_count` links. Without a `port`, only loopback works. `seed` determines the
/// flow hash key.
pub fn create_links(params: &LinkParams, port: Option<Port>, seed: u64) -> Vec<Link> {
    let shard_count = params.shard_count;
    let (mac, capabilities, queues, kernel) = match port {
        Some(port) => (port.mac, port.capabilities, port.queues, port.kernel),
        None => Default::default(),
    };
    let key_seed = if capabilities.has_trusted_peer {
        0
    } else {
        seed
    };
    let key = StdRng::seed_from_u64(key_seed).random();
    let steering = Arc::new(Steering::new(shard_count, capabilities.rss.as_ref(), key));
    let shared = SharedState::new(shard_count, params.accepts_datagrams);
    let (queue_count, has_kernel) = (queues.len(), kernel.is_some());
    let (mut queues, mut kernel) = (queues.into_iter(), kernel);
    let link = |index| {
        let (rx, port_queue) = match queues.next() {
            Some(queue) => (Some(queue.rx), PortQueue::Owned(queue.tx)),
            None if queue_count > 0 => (None, PortQueue::Shard(index % queue_count)),
            None => (None, PortQueue::None),
        };
        let (kernel_rx, kernel) = match kernel.take() {
            Some(tap) => (Some(tap.rx), ExceptionPath::Local(tap.tx)),
            None if has_kernel => (None, ExceptionPath::OnShardZero),
            None => (None, ExceptionPath::None),
        };
        let egress = Egress::new(port_queue, ShardHandoff::new(shared.clone(), index));
        let tx = Transmitter::new(params, mac, &capabilities, egress, kernel);
        Link {
            rx,
            kernel_rx,
            coalescer: Coalescer::new(),
            tx,
            steering: steering.clone(),
            faults: params
                .faults
                .as_ref()
                .map(|faults| FaultInjector::new(faults, index)),
            link_up_count: None,
            route_epoch: 0,
            next_link_check: Duration::ZERO,
            next_kernel_check: Duration::ZERO,
        }
    };
    (0..shard_count).map(link).collect()
}

/// The network layer of one shard.
pub struct Link {
    rx: Option<Box<dyn DeviceRx>>,
    kernel_rx: Option<Box<dyn DeviceRx>>,
    coalescer: Coalescer,
    tx: Transmitter,
    steering: Arc<Steering>,
    faults: Option<FaultInjector>,
    /// The port's link-up count at the last check, or `None` if the link was down.
    link_up_count: Option<u32>,
    /// The route epoch at the start of the current poll iteration.
    route_epoch: u32,
    next_link_check: Duration,
    next_kernel_check: Duration,
}

impl Link {
    /// Receives one burst each from other shards, the port and loopback, and calls `on_packet` for
    /// the packets that this shard owns. Returns the number of frames handled.
    #[inline]
    pub fn receive(
        &mut self,
        now: Duration,
        mut on_packet: impl FnMut(&mut Transmitter, Packet<'_>),
    ) -> usize {
        self.tx.egress_mut().set_now(now);
        self.route_epoch = self.tx.route_epoch();
        if now >= self.next_link_check {
            self.check_link();
        }
        let mut handled = 0;
        if self.tx.egress().handoff().shard_count() > 1 {
            handled += self.receive_from_shards(&mut on_packet);
        }
        handled += self.receive_from_port(&mut on_packet);
        if self.tx.egress().loopback_len() > 0 {
            handled += self.receive_loopback(&mut on_packet);
        }
        if self.faults.is_some() {
            handled += self.receive_delayed(&mut on_packet);
        }
        if self.kernel_rx.is_some() && now >= self.next_kernel_check {
            handled += self.relay_from_kernel();
        }
        handled
    }

    /// The transmit side.
    #[inline]
    pub fn tx(&mut self) -> &mut Transmitter {
        &mut self.tx
    }

    /// The port's IP addresses and gateways.
    pub fn addresses(&self) -> &Addresses {
        &self.tx.interface().addresses
    }

    /// Returns the index of the shard that receives the flow's packets.
    pub fn get_owner_shard(&self, local: SocketAddr, remote: SocketAddr) -> u16 {
        let owner = match self.tx.interface().addresses.is_local(remote.ip()) {
            true => self.steering.steer_local_flow(local, remote),
            false => self.steering.steer_remote_flow(local, remote),
        };
        owner as u16
    }

    /// Whether this shard receives the flow's packets.
    pub fn owns_flow(&self, local: SocketAddr, remote: SocketAddr) -> bool {
        usize::from(self.get_owner_shard(local, remote)) == self.tx.egress().handoff().index()
    }

    /// The time at which the next poll iteration is due if no frame arrives.
    pub fn deadline(&self) -> Option<Duration> {
        let delayed = self.faults.as_ref().and_then(FaultInjector::deadline);
        // A resolution may have timed out in `flush`, after the shard checked its routes.
        let has_pending_work =
            self.tx.egress().loopback_len() > 0 || self.route_epoch != self.tx.route_epoch();
        [
            delayed,
            has_pending_work.then_some(self.tx.egress().now()),
            self.tx.discovery_deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Sets the callback with which other shards wake this one after a handoff. Only the first call
    /// has an effect.
    pub fn set_waker(&mut self, wake: impl Fn() + Send + Sync + 'static) {
        self.tx.egress().handoff().set_waker(Box::new(wake));
    }

    /// Call before each sleep. Returns false if work is pending. The next `receive` ends the sleep.
    pub fn prepare_to_sleep(&mut self) -> bool {
        for device in self.rx.iter_mut().chain(&mut self.kernel_rx) {
            device.prepare_to_sleep();
        }
        (self.next_link_check, self.next_kernel_check) = Default::default();
        let egress = self.tx.egress();
        egress.loopback_len() == 0 && egress.handoff().prepare_to_sleep()
    }

    /// Descriptors that become readable when a frame arrives during a sleep.
    pub fn readiness_fds(&self) -> impl Iterator<Item = RawFd> {
        let devices = self.rx.iter().chain(&self.kernel_rx);
        devices.filter_map(|device| device.readiness_fd())
    }

    /// Enables delivery of management datagrams on all shards, like
    /// [`LinkParams::accepts_datagrams`].
    pub fn accept_datagrams(&self) {
        self.tx.egress().handoff().shared().enable_datagrams();
    }

    /// Starts or stops capturing this shard's frames.
    pub fn set_capture(&mut self, capture: Option<Capture>) {
        self.tx.egress_mut().set_capture(capture);
    }

    /// This shard's counters.
    pub fn counters(&self) -> &Counters {
        self.tx.egress().counters()
    }

    #[cold]
    fn check_link(&mut self) {
        let (tx, link_up_count) = (&mut self.tx, &mut self.link_up_count);
        self.next_link_check = tx.egress().now() + LINK_POLL_INTERVAL;
        if std::mem::replace(link_up_count, tx.egress().link_up_count()) == *link_up_count {
            return;
        }
        let is_first_shard = tx.egress().handoff().index() == 0;
        if is_first_shard {
            tx.egress()
                .handoff()
                .shared()
                .set_link_up_count(*link_up_count);
        }
        if link_up_count.is_some() {
            tx.discovery().retry_pending_now();
            if is_first_shard {
                tx.discovery().announce_addresses();
            }
        }
    }

    #[inline]
    fn receive_from_port(
        &mut self,
        on_packet: &mut impl FnMut(&mut Transmitter, Packet<'_>),
    ) -> usize {
        let (tx, faults, steering) = (&mut self.tx, &mut self.faults, &*self.steering);
        // Backpressure: without buffers to hand off a whole burst, leave frames in the port's ring.
        let can_hand_off = tx.egress().handoff().shard_count() == 1
            || tx.egress().handoff().free_buffer_count() + tx.egress().loopback_len() >= BURST_SIZE;
        let Some(rx) = self.rx.as_mut().filter(|_| can_hand_off) else {
            return 0;
        };
        let mut deliver = |tx: &mut Transmitter, frame: &mut [u8], status| {
            receive::process_frame(tx, steering, frame, Origin::Port(status), on_packet);
        };
        let coalescer = &mut self.coalescer;
        let count = rx.receive(&mut |frame, status| {
            tx.egress_mut().record_received(frame);
            if let Some(Origin::Port(status)) =
                apply_faults(faults, tx, frame, Origin::Port(status))
            {
                coalescer.push(frame, status, &mut |frame, status| {
                    deliver(tx, frame, status)
                });
            }
        });
        coalescer.flush(&mut |frame, status| deliver(tx, frame, status));
        count
    }

    fn receive_loopback(
        &mut self,
        on_packet: &mut impl FnMut(&mut Transmitter, Packet<'_>),
    ) -> usize {
        let count = self.tx.egress().loopback_len().min(BURST_SIZE);
        for _ in 0..count {
            let Some(mut packet_buffer) = self.tx.egress_mut().pop_loopback() else {
                break;
            };
            let frame = packet_buffer.frame();
            if let Some(origin) = apply_faults(&mut self.faults, &mut self.tx, frame, Origin::Local)
            {
                receive::process_frame(&mut self.tx, &self.steering, frame, origin, on_packet);
            }
            self.tx.egress_mut().handoff_mut().recycle(packet_buffer);
        }
        count
    }

    fn receive_delayed(
        &mut self,
        on_packet: &mut impl FnMut(&mut Transmitter, Packet<'_>),
    ) -> usize {
        let mut count = 0;
        while count < 2 * BURST_SIZE
            && let Some(faults) = &mut self.faults
            && let Some(mut delayed) = faults.pop_due(self.tx.egress().now())
        {
            receive::process_frame(
                &mut self.tx,
                &self.steering,
                &mut delayed.frame,
                delayed.origin,
                on_packet,
            );
            faults.recycle(delayed);
            count += 1;
        }
        count
    }

    fn receive_from_shards(
        &mut self,
        on_packet: &mut impl FnMut(&mut Transmitter, Packet<'_>),
    ) -> usize {
        let (tx, mut count) = (&mut self.tx, 0);
        tx.egress().handoff().clear_sleeping();
        tx.egress_mut().handoff_mut().reclaim_buffers();
        while count < BURST_SIZE
            && let Some(update) = tx.egress().handoff().pop_neighbor_update()
        {
            tx.discovery().apply_update(update);
            count += 1;
        }
        for action in [
            HandoffAction::Deliver,
            HandoffAction::Transmit,
            HandoffAction::Kernel,
        ] {
            for _ in 0..BURST_SIZE {
                let blocked =
                    matches!(action, HandoffAction::Transmit) && !tx.egress_mut().can_relay();
                let Some(mut packet_buffer) = (!blocked)
                    .then(|| tx.egress().handoff().pop_frame(action))
                    .flatten()
                else {
                    break;
                };
                let frame = packet_buffer.frame();
                match action {
                    HandoffAction::Deliver => {
                        receive::process_frame(tx, &self.steering, frame, Origin::Shard, on_packet)
                    }
                    HandoffAction::Transmit => tx.egress_mut().send_frame(frame),
                    HandoffAction::Kernel => {
                        tx.forward_frame_to_kernel(frame, RxChecksum::Unchecked)
                    }
                }
                tx.egress_mut().handoff_mut().recycle(packet_buffer);
                count += 1;
            }
        }
        count
    }

    fn relay_from_kernel(&mut self) -> usize {
        let tx = &mut self.tx;
        let Some(tap) = self
            .kernel_rx
            .as_mut()
            .filter(|_| tx.egress_mut().can_relay())
        else {
            return 0;
        };
        let count = tap.receive(&mut |frame, checksum_status| {
            exception_path::complete_partial_checksum(frame, checksum_status);
            tx.egress_mut().counters_mut().from_kernel += 1;
            tx.egress_mut().send_frame(frame);
        });
        if count == 0 {
            self.next_kernel_check = tx.egress().now() + TAP_POLL_INTERVAL;
        }
        count
    }
}

#[inline(always)]
fn apply_faults(
    faults: &mut Option<FaultInjector>,
    tx: &mut Transmitter,
    frame: &mut [u8],
    origin: Origin,
) -> Option<Origin> {
    match faults {
        None => Some(origin),
        Some(faults) => {
            let egress = tx.egress_mut();
            faults.apply(egress.now(), frame, origin, egress.counters_mut())
        }
    }
}
