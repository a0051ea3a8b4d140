//! The poll loop.

mod buffers;
mod commands;
mod report;
mod send_queues;
mod sockets;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rnic_queues::{AppId, MemoryTable, Wake};

use crate::connection_table::ConnectionTable;
use crate::context::ShardContext;
use crate::datagram::{DatagramRouter, DatagramSocket};
use crate::llp::TransmitStatus;
use crate::mailbox::Mailbox;
use crate::network::{Network, ShardTables, SocketNetwork, TcpNetwork};
use crate::polled_set::PolledSet;
use crate::qp_registry::QpOwner;
use crate::scheduler::{EntryIndex, Scheduler};
use crate::time::NEVER;
use crate::transport::Transport;
use crate::{Command, ShardHandle, ShardParams};
use send_queues::SendQueues;

/// The maximum number of QPs that one poll iteration serves, and of timers that it runs.
const BURST_SIZE: usize = 32;
/// The maximum sleep interval while the port's transmit queue or the event queue is full.
const QUEUE_FULL_RETRY_INTERVAL: Duration = Duration::from_micros(200);

/// The part of the RNIC that runs on one CPU core.
pub struct Shard<N: Network = TcpNetwork> {
    network: N,
    sockets: Option<Box<SocketNetwork>>,
    scheduler: Scheduler<Transport<N::Llp>>,
    connections: ConnectionTable,
    datagrams: DatagramRouter,
    cx: ShardContext,
    polled_qps: PolledSet,
    /// The entries of the current transmit burst, with their results.
    served_entries: Vec<(EntryIndex, TransmitStatus)>,
    is_sleeping: bool,
    /// Whether the port's transmit queue was full in the last poll iteration.
    is_port_full: bool,
    /// The numbers of idle and of busy poll iterations.
    poll_counts: [u64; 2],
}

impl<N: Network> Shard<N> {
    /// Creates the shard with the given `index`. `wake_shard` is called only while the shard sleeps.
    /// `wake_control` is called after each poll iteration that posted events or executed commands.
    pub fn new(
        index: u16,
        params: ShardParams,
        mut network: N,
        wake_shard: Arc<dyn Wake>,
        wake_control: Arc<dyn Wake>,
    ) -> (Self, ShardHandle) {
        let (mailbox, handle) = Mailbox::new(wake_shard.clone(), wake_control);
        network.set_waker(wake_shard);
        let shard = Self {
            network,
            sockets: None,
            scheduler: Scheduler::new(),
            connections: ConnectionTable::default(),
            datagrams: DatagramRouter::default(),
            cx: ShardContext::new(index, params, mailbox),
            polled_qps: PolledSet::new(),
            served_entries: Vec::with_capacity(BURST_SIZE),
            is_sleeping: false,
            is_port_full: false,
            poll_counts: [0; 2],
        };
        (shard, handle)
    }

    /// Runs one poll iteration. Returns true if it found work, in which case another must follow.
    ///
    /// It transmits before it receives. An application that polls the shard therefore gets its
    /// completions immediately, and its response can carry the ACK.
    pub fn poll(&mut self, now: Duration) -> bool {
        self.begin_iteration(now);
        let mut is_busy = self.cx.mailbox().has_commands();
        if is_busy {
            self.process_commands();
        }
        is_busy |= self.poll_doorbells();
        if self.datagrams.is_active() {
            let tx = self.network.get_transmitter();
            is_busy |= self.datagrams.poll(&mut self.scheduler, &mut self.cx, tx);
        }
        is_busy |= self.transmit_burst();
        let (network, tables) = &mut self.borrow_network();
        is_busy |= network.receive(tables);
        if self.sockets.is_some() {
            is_busy |= self.receive_from_sockets();
        }
        self.flush_buffers();
        // Timers run after receiving. If this thread was descheduled, the ACK that cancels an
        // expired timer may have been waiting in the RX queue.
        is_busy |= self.run_timers();
        self.poll_counts[usize::from(is_busy)] += 1;
        self.cx.flush_events();
        is_busy
    }

    /// Runs only the transmit half of a poll iteration. Returns true if it found work.
    pub fn transmit(&mut self, now: Duration) -> bool {
        self.begin_iteration(now);
        let is_busy = self.poll_doorbells() | self.transmit_burst();
        self.cx.flush_events();
        is_busy
    }

    /// Transmits the new WQEs of the QP in doorbell slot `slot` of `app`, in place of a doorbell.
    /// Returns false if no connection of this shard has that QP.
    #[inline]
    pub fn transmit_qp(&mut self, now: Duration, app: AppId, slot: u32) -> bool {
        let Some(QpOwner::Transport(index)) = self.cx.qps_mut().find_by_doorbell(app, slot) else {
            return false;
        };
        self.begin_iteration(now);
        self.scheduler.schedule(index);
        for _ in 0..self.scheduler.ready_count().div_ceil(BURST_SIZE) {
            self.transmit_burst();
        }
        self.cx.flush_events();
        true
    }

    /// Serves the QPs that the last poll iteration left ready. Returns true if there were any.
    pub fn finish_transmission(&mut self) -> bool {
        self.transmit(self.cx.time())
    }

    /// Executes a command at once, ahead of any in the mailbox. A poll iteration must follow.
    pub fn execute(&mut self, now: Duration, command: Command) {
        self.begin_iteration(now);
        self.execute_command(command);
    }

    #[inline(always)]
    fn borrow_network(&mut self) -> (&mut N, ShardTables<'_, N::Llp>) {
        let tables = ShardTables {
            scheduler: &mut self.scheduler,
            connections: &mut self.connections,
            datagrams: &mut self.datagrams,
            cx: &mut self.cx,
        };
        (&mut self.network, tables)
    }

    #[inline]
    fn begin_iteration(&mut self, now: Duration) {
        self.cx.advance_time(now);
        if std::mem::take(&mut self.is_sleeping) {
            self.cx.mailbox().clear_sleeping();
            self.cx.qps_mut().clear_sleeping();
            self.network.clear_sleeping();
            self.datagrams.clear_sleeping();
        }
    }

    /// Serves the QPs that have work, and flushes the port. Returns true if any made progress.
    #[inline(always)]
    fn transmit_burst(&mut self) -> bool {
        let (mut is_busy, mut is_port_full) = (false, false);
        for _ in 0..self.scheduler.ready_count().min(BURST_SIZE) {
            if let Some(index) = self.scheduler.pop_ready() {
                let status = match &mut self.scheduler[index] {
                    Transport::Iwarp(connection, llp) => connection.serve(
                        llp,
                        &mut self.network.borrow_io(self.cx.now()),
                        &mut self.cx,
                    ),
                    Transport::Socket(connection, llp) => {
                        SocketNetwork::serve(connection, llp, &mut self.cx)
                    }
                    Transport::Ud(transport) => {
                        let tx = self.network.get_transmitter();
                        Some(self.datagrams.serve(transport, index, &mut self.cx, tx))
                    }
                };
                match status {
                    Some(status) => {
                        self.served_entries.push((index, status));
                        is_port_full = status == TransmitStatus::PortFull;
                    }
                    None => self.remove_connection(index),
                }
            }
            if is_port_full {
                break;
            }
            is_busy = true;
        }
        // The frames leave before the bookkeeping, which therefore adds no latency to them.
        self.is_port_full = self.network.flush() || is_port_full;
        if !self.served_entries.is_empty() {
            self.flush_buffers();
            self.reschedule_served_entries();
        }
        is_busy
    }

    #[cold]
    fn remove_connection(&mut self, index: EntryIndex) {
        let (network, tables) = &mut self.borrow_network();
        match tables.remove_socket(index) {
            Some(conn) => self.report_socket_release(conn),
            None => network.remove(tables, index),
        }
    }

    /// Schedules the QPs that have new WQEs. Returns true if it flushed a disconnected QP.
    #[inline(always)]
    fn poll_doorbells(&mut self) -> bool {
        let now = self.cx.now();
        let queues = &mut SendQueues {
            scheduler: &mut self.scheduler,
            shard_index: self.cx.shard_index(),
        };
        self.polled_qps.poll(queues, now);
        self.cx.qps_mut().drain_doorbells(|index| {
            self.polled_qps.try_insert(queues, index, now);
            queues.scheduler.schedule(index);
        });
        self.cx.qps().has_scheduled_flushes() && self.flush_disconnected_qps()
    }

    /// Returns true if any QP's flush was due.
    #[cold]
    fn flush_disconnected_qps(&mut self) -> bool {
        let (now, mut is_busy) = (self.cx.now(), false);
        while let Some(qp) = self.cx.qps_mut().pop_due_qp(now) {
            self.cx.retain_disconnected_qp(qp);
            is_busy = true;
        }
        is_busy
    }

    #[inline(always)]
    fn reschedule_served_entries(&mut self) {
        let io = &self.network.borrow_io(self.cx.now());
        for &(index, status) in &self.served_entries {
            let transport = &mut self.scheduler[index];
            if let Some(connection) = transport.get_connection()
                && let Some(id) = connection.take_completed_setup()
            {
                self.connections.mark_established(id);
            }
            let deadline = transport.update_timers(io, &self.cx);
            self.scheduler.arm_timer(index, deadline);
            self.scheduler.reschedule(index, status);
        }
        self.served_entries.clear();
    }

    /// Runs the expired timers, and serves their entries. Returns true if any timer expired.
    #[inline]
    fn run_timers(&mut self) -> bool {
        let (now, mut count, mut is_scheduled) = (self.cx.now(), 0, false);
        while count < BURST_SIZE
            && let Some(index) = self.scheduler.pop_expired(now)
        {
            let io = &mut self.network.borrow_io(now);
            match self.scheduler[index].handle_timer(io, &mut self.cx) {
                Some(deadline) => self.scheduler.arm_timer(index, deadline),
                None => {
                    self.scheduler.schedule(index);
                    is_scheduled = true;
                }
            }
            count += 1;
        }
        if is_scheduled {
            self.transmit(self.cx.time());
        }
        count > 0
    }

    /// The time at which [`Self::poll`] must next be called if there is no wakeup.
    pub fn deadline(&self) -> Option<Duration> {
        let timer = (self.scheduler.next_deadline())
            .min(self.datagrams.get_deadline(self.cx.now()))
            .min(self.cx.qps().get_flush_deadline());
        let timer = Some(timer).filter(|&deadline| deadline != NEVER);
        let is_queue_full = self.is_port_full || self.cx.mailbox().is_backlogged();
        let retry = is_queue_full.then(|| self.cx.time() + QUEUE_FULL_RETRY_INTERVAL);
        let deadlines = [
            timer.map(Duration::from_nanos),
            retry,
            self.network.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Requests a wakeup on commands, doorbells and input. Returns false if work is already pending.
    /// The next poll iteration cancels the request.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.is_sleeping = true;
        // Entries that wait for a full port are retried at `deadline`.
        let blocked_count = match self.is_port_full {
            true => self.scheduler.ready_count(),
            false => 0,
        };
        self.polled_qps.clear(&mut SendQueues {
            scheduler: &mut self.scheduler,
            shard_index: self.cx.shard_index(),
        });
        let (network, tables) = &mut self.borrow_network();
        tables.scheduler.ready_count() == blocked_count
            && tables.cx.mailbox().prepare_to_sleep()
            && tables.cx.qps_mut().prepare_to_sleep()
            && tables.datagrams.prepare_to_sleep()
            && network.prepare_to_sleep(tables)
            && (self.sockets.is_none() || self.prepare_sockets_to_sleep())
    }

    /// Whether the next poll iteration would transmit more than ACKs.
    #[inline]
    pub fn has_urgent_output(&self) -> bool {
        (self.scheduler.iter_ready()).any(Transport::has_urgent_output)
    }

    /// The descriptors that input makes readable during a sleep, or `None` if some input causes no
    /// wakeup. They stay open while the shard exists.
    pub fn list_readiness_fds(&self) -> Option<Vec<RawFd>> {
        let mut fds = self.network.list_readiness_fds()?;
        fds.extend(self.sockets.as_ref().map(|it| it.get_readiness_fd()));
        fds.extend(self.datagrams.readiness_fd());
        Some(fds)
    }

    /// Makes the gateway reach other machines through `socket`. Call it before
    /// [`Self::list_readiness_fds`].
    pub fn set_datagram_socket(&mut self, socket: Arc<dyn DatagramSocket>) {
        self.datagrams.set_socket(socket);
    }

    /// The shard's STag table.
    pub fn memory_mut(&mut self) -> &mut MemoryTable {
        self.cx.memory_mut()
    }

    /// Whether no command is pending, and every connection is closed and fully acknowledged.
    pub fn is_drained(&self) -> bool {
        !self.cx.mailbox().has_commands()
            && self.scheduler.iter().all(|(_, entry)| entry.is_closed())
            && self.are_closes_acknowledged()
    }

    /// Whether every closed connection has nothing left to send and is fully acknowledged, and
    /// every completed datagram has been sent.
    pub fn are_closes_acknowledged(&self) -> bool {
        self.datagrams.is_drained()
            && (self.scheduler.iter())
                .filter(|(_, entry)| entry.is_closed())
                .all(|(index, entry)| entry.is_fully_acked() && !self.scheduler.is_scheduled(index))
    }

    /// The message counters.
    #[inline]
    pub fn counters(&self) -> &rnic_qp::Counters {
        self.cx.counters()
    }

    /// The number of connections, in any state.
    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }
}
