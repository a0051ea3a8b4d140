//! A connection, which owns the buffers of its outstanding work requests.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::deadline::Deadline;
use crate::queue_pair::{QueuePair, UnconnectedEndpoint, post_work};
use crate::raw::{Channel, Cq, CqConfig, CqId, SendOp};
use crate::work::{Done, Work, WorkError};
use crate::{Access, Buffer, Error, ErrorKind, Exposed, PeerParams, Remote, Result, Rnic};

/// How long [`Connection::wait`] busy-polls before it sleeps, and how often it reads the clock.
const SPIN_DURATION: Duration = Duration::from_micros(100);
const POLLS_PER_CLOCK_READ: usize = 32;

/// A reliable connection. Dropping it closes the connection, and discards outstanding work
/// requests.
///
/// Each of the send queue and the receive queue completes in posting order.
pub struct Connection {
    // Dropped before `posted`, so that the RNIC no longer accesses the buffers.
    pub(crate) queue_pair: QueuePair,
    /// The buffers of the outstanding work requests. The `wr_id` is the index of the work queue.
    posted: [VecDeque<Buffer>; 2],
    cq: Cq,
    depth: usize,
    /// Whether an event loop monitors the channel's descriptor.
    is_monitored: AtomicBool,
    /// Whether the CQ's events go to the channel of a `ConnectionSet`.
    is_in_set: bool,
}

impl Connection {
    /// Creates the queues of a connection that has not been established.
    pub(crate) fn new(rnic: &Rnic, endpoint: UnconnectedEndpoint, depth: u32) -> Result<Self> {
        let cq = rnic.raw().create_cq(&CqConfig {
            depth: depth.saturating_mul(2),
            notify: Some(endpoint.channel()),
            events: None,
        })?;
        Ok(Self {
            queue_pair: QueuePair::new(rnic, endpoint, &cq, depth)?,
            posted: [(); 2].map(|()| VecDeque::with_capacity(depth as usize)),
            cq,
            depth: depth as usize,
            is_monitored: AtomicBool::new(false),
            is_in_set: false,
        })
    }

    /// The private data and parameters that the peer sent during connection setup.
    pub fn peer(&self) -> &PeerParams {
        self.queue_pair.peer()
    }

    /// Creates an MR that only this connection's peer can access.
    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        self.queue_pair.expose(len, access)
    }

    /// Closes the connection once the send queue has completed. Outstanding receives then fail with
    /// [`ErrorKind::Closed`], and return their buffers.
    pub fn disconnect(&self) -> Result<()> {
        self.queue_pair.endpoint().disconnect()
    }

    /// Posts a receive for the whole capacity of `buffer`.
    #[inline]
    pub fn receive(&mut self, buffer: Buffer) -> Result<(), WorkError> {
        self.post(Work::Receive, buffer)
    }

    /// Posts a Send. It completes when the payload is in TCP's send buffer.
    #[inline]
    pub fn send(&mut self, buffer: Buffer) -> Result<(), WorkError> {
        self.post(Work::Send(SendOp::Send), buffer)
    }

    /// Posts an RDMA Write. It completes when the payload is in TCP's send buffer.
    #[inline]
    pub fn write(&mut self, buffer: Buffer, to: Remote) -> Result<(), WorkError> {
        self.post(Work::Send(SendOp::Write(to)), buffer)
    }

    /// Posts an RDMA Write with Immediate, which completes one of the peer's receives with
    /// `immediate`.
    pub fn write_with(
        &mut self,
        buffer: Buffer,
        to: Remote,
        immediate: u64,
    ) -> Result<(), WorkError> {
        self.post(Work::Send(SendOp::WriteImmediate(to, immediate)), buffer)
    }

    /// Posts an RDMA Read from `from` into `buffer`.
    #[inline]
    pub fn read(&mut self, buffer: Buffer, from: Remote) -> Result<(), WorkError> {
        self.post(Work::Send(SendOp::Read(from)), buffer)
    }

    /// Atomically adds `add` to the 64-bit word at `target`. `buffer` must be 8 bytes long, and
    /// receives the original value in native byte order.
    pub fn fetch_add(&mut self, buffer: Buffer, target: Remote, add: u64) -> Result<(), WorkError> {
        self.post(Work::fetch_add(target, add), buffer)
    }

    /// Atomically sets the 64-bit word at `target` to `swap` if it equals `compare`. `buffer`
    /// receives the original value, as for [`fetch_add`](Self::fetch_add).
    pub fn compare_swap(
        &mut self,
        buffer: Buffer,
        target: Remote,
        compare: u64,
        swap: u64,
    ) -> Result<(), WorkError> {
        self.post(Work::compare_swap(target, compare, swap), buffer)
    }

    #[inline(always)]
    fn post(&mut self, work: Work, mut buffer: Buffer) -> Result<(), WorkError> {
        let queue_index = work.get_queue_index();
        let (posted, QueuePair { qp, pd, .. }) = (&mut self.posted[queue_index], &self.queue_pair);
        let result = if posted.len() == self.depth {
            Err(Error::new(
                ErrorKind::Busy,
                "the work queue is full: poll for completions, or raise `Options::depth`",
            ))
        } else {
            // SAFETY: `posted` owns the buffer until its completion is polled or the QP is destroyed.
            unsafe { post_work((qp, pd), queue_index as u64, work, &mut buffer) }
        };
        match result {
            Ok(()) => posted.push_back(buffer),
            Err(error) => return Err(WorkError::with_buffer(error, buffer)),
        }
        Ok(())
    }

    /// Takes the next completion, if there is one.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Done>, WorkError> {
        let done = self.take_completion()?;
        if done.is_none() && *self.is_monitored.get_mut() && !self.is_in_set {
            self.reset_descriptor();
        }
        Ok(done)
    }

    #[inline]
    pub(crate) fn take_completion(&mut self) -> Result<Option<Done>, WorkError> {
        let mut polled = None;
        self.cq.poll(1, |completion| polled = Some(completion))?;
        let Some(completion) = polled else {
            return Ok(None);
        };
        match (self.posted.get_mut(completion.wr_id as usize)).and_then(VecDeque::pop_front) {
            Some(buffer) => self.queue_pair.complete(&completion, buffer).map(Some),
            None => Err((self.queue_pair.get_completion_error(completion.status)).into()),
        }
    }

    /// Waits for the next completion. It busy-polls briefly, and then sleeps.
    pub fn wait(&mut self) -> Result<Done, WorkError> {
        let done = self.wait_for_completion(None)?;
        Ok(done.expect("a wait without a timeout returns a completion"))
    }

    /// Like [`wait`](Self::wait), but returns `None` after `timeout`. The work requests stay posted.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<Done>, WorkError> {
        self.wait_for_completion(Some(timeout))
    }

    #[inline]
    fn wait_for_completion(
        &mut self,
        timeout: Option<Duration>,
    ) -> Result<Option<Done>, WorkError> {
        self.check_not_in_set()?;
        if self.posted.iter().all(VecDeque::is_empty) {
            return Err(Error::invalid("no work is posted, so none can complete").into());
        }
        if let Some(done) = self.take_completion()? {
            return Ok(Some(done));
        }
        let result = self.poll_until_deadline(Deadline::after(timeout));
        // The wait may have consumed the event that kept the descriptor readable.
        if *self.is_monitored.get_mut() {
            self.reset_descriptor();
        }
        result
    }

    fn poll_until_deadline(&mut self, deadline: Deadline) -> Result<Option<Done>, WorkError> {
        let (mut spin_start, mut is_armed) = (None, false);
        loop {
            for _ in 0..POLLS_PER_CLOCK_READ {
                if let Some(done) = self.take_completion()? {
                    return Ok(Some(done));
                }
            }
            if deadline.has_expired() {
                return Ok(None);
            } else if is_armed {
                deadline.wait_for_event(self.queue_pair.channel())?;
                is_armed = false;
            } else if spin_start.get_or_insert_with(Instant::now).elapsed() > SPIN_DURATION {
                self.cq.arm(false);
                is_armed = true;
            }
        }
    }

    /// A descriptor for `poll`, `epoll` or another event loop. It becomes readable when there is a
    /// completion. Then call [`poll`](Self::poll) until it returns `None`, which clears the
    /// descriptor. It may also become readable spuriously. Do not read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.check_not_in_set()?;
        let descriptor = self.queue_pair.channel().descriptor()?;
        if !self.is_monitored.swap(true, Relaxed) {
            self.reset_descriptor();
        }
        Ok(descriptor)
    }

    /// Makes the descriptor readable now if the CQ has a completion, and otherwise at the next one.
    #[inline(never)]
    fn reset_descriptor(&self) {
        // Once the RNIC has stopped, this fails and the descriptor stays readable.
        while let Ok(Some(_)) = self.queue_pair.channel().try_next() {}
        self.request_event();
    }

    /// Requests an event for the CQ's oldest completion, which may exist already.
    pub(crate) fn request_event(&self) {
        self.cq.arm_or_notify();
    }

    pub(crate) fn get_cq_id(&self) -> CqId {
        self.cq.id()
    }

    /// Delivers the CQ's events to the `channel` of a set, or with `None` to this connection's own.
    pub(crate) fn redirect_events(&mut self, channel: Option<&Channel>) -> Result<()> {
        (self.cq).set_notify_channel(channel.unwrap_or(self.queue_pair.channel()))?;
        self.is_in_set = channel.is_some();
        self.request_event();
        Ok(())
    }

    #[inline]
    fn check_not_in_set(&self) -> Result<()> {
        match self.is_in_set {
            true => Err(Error::invalid(
                "the connection is in a `ConnectionSet`: wait on the set, or remove the connection",
            )),
            false => Ok(()),
        }
    }
}
