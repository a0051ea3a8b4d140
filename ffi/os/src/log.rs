//! Non-blocking output to standard error, so that a full pipe cannot stall a shard.
//!
//! Lines pass through a bounded queue to the `rnic-log` thread. Lines that do not fit are dropped,
//! and their number is logged when standard error is writable again. A process's first line starts
//! the thread, so a program that logs nothing stays single-threaded, and a forked child gets its
//! own queue. `tracing-appender` offers neither.

use std::io::{self, Write};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{process, ptr, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// The maximum number of lines that wait for standard error.
const QUEUE_CAPACITY: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const FLUSH_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Null, or a leaked queue. It is not behind a lock, which another thread could hold at a fork.
static QUEUE: AtomicPtr<Queue> = AtomicPtr::new(ptr::null_mut());

struct Queue {
    /// The process that has the writer thread.
    process_id: u32,
    sender: SyncSender<Vec<u8>>,
    /// Lines that are queued or being written.
    pending_count: AtomicUsize,
    /// Lines that were dropped since the last report.
    dropped_count: AtomicUsize,
}

/// A writer for `tracing-subscriber` that passes each write to [`write_line`].
pub struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write_line(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Queues `line`, which includes its newline, for standard error. Never waits for the reader.
pub fn write_line(line: impl Into<Vec<u8>>) {
    let Some(queue) = get_queue().or_else(start_writer_thread) else {
        return;
    };
    queue.pending_count.fetch_add(1, Relaxed);
    if queue.sender.try_send(line.into()).is_err() {
        queue.dropped_count.fetch_add(1, Relaxed);
        queue.pending_count.fetch_sub(1, Release);
    }
}

/// Waits for up to one second until all queued lines are written. `exit(3)` also calls it.
pub fn flush() {
    let deadline = Instant::now() + FLUSH_TIMEOUT;
    while get_queue().is_some_and(|queue| queue.pending_count.load(Acquire) > 0)
        && Instant::now() < deadline
    {
        thread::sleep(FLUSH_POLL_INTERVAL);
    }
}

/// Returns this process's queue, and never one that was inherited from its parent.
fn get_queue() -> Option<&'static Queue> {
    // SAFETY: `QUEUE` is null or points to a leaked `Queue`, which is never mutably borrowed.
    unsafe { QUEUE.load(Acquire).as_ref() }.filter(|queue| queue.process_id == process::id())
}

/// Creates this process's queue. If the thread cannot be spawned, the next line tries again.
#[cold]
fn start_writer_thread() -> Option<&'static Queue> {
    let inherited = QUEUE.load(Acquire);
    if let Some(queue) = get_queue() {
        return Some(queue);
    }
    let (sender, receiver) = sync_channel(QUEUE_CAPACITY);
    crate::spawn_without_signals("rnic-log", move || run_writer(receiver)).ok()?;
    let queue = Box::into_raw(Box::new(Queue {
        process_id: process::id(),
        sender,
        pending_count: AtomicUsize::new(0),
        dropped_count: AtomicUsize::new(0),
    }));
    if (QUEUE.compare_exchange(inherited, queue, AcqRel, Acquire)).is_err() {
        // Another thread was first. Dropping the sender ends the surplus writer thread.
        // SAFETY: `queue` comes from `Box::into_raw` above, and was not published.
        drop(unsafe { Box::from_raw(queue) });
    }
    register_exit_handler();
    get_queue()
}

fn register_exit_handler() {
    extern "C" fn flush_at_exit() {
        flush();
    }
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the handler is a static function, which uses only data that is never freed.
        unsafe { libc::atexit(flush_at_exit) };
    }
}

fn run_writer(receiver: Receiver<Vec<u8>>) {
    // A pinned shard may have spawned this thread, so take the main thread's CPU affinity.
    let _ = sched_getaffinity(Some(rustix::process::getpid()))
        .and_then(|cpus| sched_setaffinity(None, &cpus));
    for line in receiver {
        write_to_stderr(&line);
        let Some(queue) = get_queue() else { continue };
        let dropped_count = queue.dropped_count.swap(0, Relaxed);
        if dropped_count > 0 {
            let report =
                format!("rnic: dropped {dropped_count} log lines: standard error was blocked\n");
            write_to_stderr(report.as_bytes());
        }
        queue.pending_count.fetch_sub(1, Release);
    }
}

/// Bypasses `std::io::stderr`, whose lock a blocked write would leave held in a forked child.
fn write_to_stderr(mut bytes: &[u8]) {
    let stderr = rustix::stdio::stderr();
    while !bytes.is_empty() {
        match rustix::io::write(stderr, bytes) {
            Ok(written @ 1..) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], None);
            }
            Ok(0) | Err(_) => return,
        }
    }
}
