//! The bounded command and event queues between a shard and the control plane, and their wakeups.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use crossbeam_queue::ArrayQueue;
use rnic_queues::Wake;

use crate::{Command, Event};

const QUEUE_DEPTH: usize = 1024;

struct Queues {
    commands: ArrayQueue<Command>,
    events: ArrayQueue<Event>,
    /// The number of commands that the shard has executed.
    applied_count: AtomicU64,
    is_shard_sleeping: AtomicBool,
    wake_shard: Arc<dyn Wake>,
}

/// The sequence number of a command on its shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommandSequence(u64);

/// The control plane's end of the queues.
pub struct ShardHandle {
    queues: Arc<Queues>,
    /// The commands that did not fit in the queue.
    backlog: VecDeque<Command>,
    submitted_count: u64,
}

impl ShardHandle {
    /// Queues a command and wakes the shard.
    pub fn submit(&mut self, command: Command) -> CommandSequence {
        self.backlog.push_back(command);
        self.flush();
        self.submitted_count += 1;
        CommandSequence(self.submitted_count)
    }

    /// Moves backlogged commands to the queue. Call it whenever the shard wakes the control plane.
    pub fn flush(&mut self) {
        let queues = &*self.queues;
        if !self.backlog.is_empty() {
            drain_into(&mut self.backlog, &queues.commands);
            // Pairs with the fence in `prepare_to_sleep`: either the shard sees the command, or this
            // thread sees `is_shard_sleeping`.
            fence(SeqCst);
            let is_sleeping = &queues.is_shard_sleeping;
            if is_sleeping.load(Relaxed) && is_sleeping.swap(false, Relaxed) {
                queues.wake_shard.wake();
            }
        }
    }

    /// Whether the shard has executed all commands up to and including `sequence`.
    pub fn is_applied(&self, sequence: CommandSequence) -> bool {
        self.queues.applied_count.load(Acquire) >= sequence.0
    }

    /// Removes and returns the oldest event.
    pub fn pop_event(&self) -> Option<Event> {
        self.queues.events.pop()
    }
}

fn drain_into<T>(backlog: &mut VecDeque<T>, queue: &ArrayQueue<T>) {
    while let Some(item) = backlog.pop_front() {
        if let Err(item) = queue.push(item) {
            return backlog.push_front(item);
        }
    }
}

/// The shard's end of the queues.
pub struct Mailbox {
    queues: Arc<Queues>,
    /// The events that did not fit in the queue. No connection is accepted while there are any.
    backlog: VecDeque<Event>,
    /// Published at the end of the poll iteration, so that a command's effects are visible by then.
    applied_count: u64,
    /// Whether the control plane must be woken at the end of the poll iteration.
    is_wakeup_pending: bool,
    wake_control: Arc<dyn Wake>,
}

impl Mailbox {
    pub fn new(wake_shard: Arc<dyn Wake>, wake_control: Arc<dyn Wake>) -> (Self, ShardHandle) {
        let queues = Arc::new(Queues {
            commands: ArrayQueue::new(QUEUE_DEPTH),
            events: ArrayQueue::new(QUEUE_DEPTH),
            applied_count: AtomicU64::new(0),
            is_shard_sleeping: AtomicBool::new(false),
            wake_shard,
        });
        let mailbox = Self {
            queues: queues.clone(),
            backlog: VecDeque::new(),
            applied_count: 0,
            is_wakeup_pending: false,
            wake_control,
        };
        let handle = ShardHandle {
            queues,
            backlog: VecDeque::new(),
            submitted_count: 0,
        };
        (mailbox, handle)
    }

    #[inline]
    pub fn has_commands(&self) -> bool {
        !self.queues.commands.is_empty()
    }

    pub fn pop_command(&self) -> Option<Command> {
        self.queues.commands.pop()
    }

    pub fn mark_applied(&mut self, command_count: u64) {
        self.applied_count += command_count;
        self.is_wakeup_pending = true;
    }

    pub fn post(&mut self, event: Event) {
        self.is_wakeup_pending = true;
        if self.is_backlogged() {
            self.backlog.push_back(event);
        } else if let Err(event) = self.queues.events.push(event) {
            self.backlog.push_back(event);
        }
    }

    /// Whether the event queue has overflowed into the backlog.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Publishes the progress of a poll iteration, if there was any.
    #[inline]
    pub fn flush(&mut self) {
        if self.is_wakeup_pending {
            self.notify_control_plane();
        }
    }

    #[cold]
    fn notify_control_plane(&mut self) {
        drain_into(&mut self.backlog, &self.queues.events);
        self.queues.applied_count.store(self.applied_count, Release);
        self.is_wakeup_pending = self.is_backlogged();
        self.wake_control.wake();
    }

    /// Requests a wakeup on the next command. Returns false if one is already queued.
    pub fn prepare_to_sleep(&self) -> bool {
        self.queues.is_shard_sleeping.store(true, Relaxed);
        fence(SeqCst);
        !self.has_commands()
    }

    /// Cancels the request of [`Self::prepare_to_sleep`].
    pub fn clear_sleeping(&self) {
        self.queues.is_shard_sleeping.store(false, Relaxed);
    }
}
