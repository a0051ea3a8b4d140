//! An application's channel to the control plane, which may be in another process.

use std::sync::Arc;
use std::time::Duration;

use rnic_queues::{AccessContext, Bind, Memory, PdId, QpId, Sge, SharedMemory, Wake};

use crate::{ConnectionReport, Error, InlineProgress, Result};
use crate::{Cursor, Inspect, MrAttributes, Reply, Request, SessionInfo, Statistics};

/// A range of the application's memory that is to be registered.
#[derive(Clone, Debug)]
pub struct MemoryRange {
    /// The start address in the application's address space.
    pub start: *mut u8,
    /// The length in bytes.
    pub len: usize,
    /// If the range is from the RNIC's allocator: its shared mapping, and its offset in that.
    pub shared: Option<(Arc<SharedMemory>, usize)>,
}

impl MemoryRange {
    /// Returns the bytes, for a shard in this process.
    ///
    /// # Safety
    ///
    /// The range must meet the requirements of [`Memory::borrowed`] while the result is in use.
    pub unsafe fn to_memory(&self) -> Result<Memory> {
        match self.shared.clone() {
            Some((mapping, offset)) => Memory::shared(mapping, offset, self.len)
                .ok_or_else(|| Error::invalid("the MR extends past the end of its allocation")),
            // SAFETY: the caller keeps the range valid.
            None => Ok(unsafe { Memory::borrowed(self.start, self.len) }),
        }
    }
}

/// One application's session with an RNIC. Dropping it frees all of the application's objects.
///
/// A channel is created with an [`EventSink`](crate::EventSink). An event that was raised before a
/// reply reaches that sink no later than the reply reaches the caller.
pub trait ControlChannel: Send + Sync {
    /// The parameters that the RNIC returned when the session was opened.
    fn session_info(&self) -> &SessionInfo;

    /// The shared memory that holds the application's rings.
    fn heap(&self) -> &Arc<SharedMemory>;

    /// The shared memory that holds the guard of a [`Reply::GuardedMr`].
    fn guard_heap(&self) -> &Arc<SharedMemory> {
        self.heap()
    }

    /// Present if the application's own calls run a shard.
    fn progress(&self) -> Option<Arc<dyn InlineProgress>>;

    /// The waker of each shard.
    fn wakers(&self) -> Vec<Arc<dyn Wake>>;

    /// Sends a request and blocks until its reply. Threads may call this concurrently.
    fn call(&self, request: Request) -> Result<Reply>;

    /// Registers an MR. Returns [`Reply::Stag`] or [`Reply::GuardedMr`].
    ///
    /// # Safety
    ///
    /// The range must meet the requirements of [`Memory::borrowed`]
    /// until the MR is deregistered.
    unsafe fn register_mr(&self, region: MrAttributes, bytes: MemoryRange) -> Result<Reply>;

    /// Reports that `bind` has been posted to `qp`, in the PD `pd`.
    fn report_bind(&self, _pd: PdId, _qp: QpId, _bind: &Bind) {}

    /// Fills `output` from `sges`, with the checks that a shard makes. Returns false if they fail, or
    /// if the application has no STag table of its own.
    fn gather(&self, _sges: &[Sge], _access_context: AccessContext, _output: &mut [u8]) -> bool {
        false
    }

    /// Returns the statistics of the whole RNIC. Only the user who runs the RNIC may call this.
    fn query_statistics(&self) -> Result<Statistics> {
        match self.call(Request::Inspect(Inspect::Statistics))? {
            Reply::Statistics(statistics) => Ok(*statistics),
            _ => Err(Error::unfitting()),
        }
    }

    /// Lists all connections, with the same permission. One that opens or closes during the call
    /// may be omitted.
    fn list_connections(&self) -> Result<Vec<ConnectionReport>> {
        let (mut connections, mut next) = (Vec::new(), Some(Cursor::default()));
        while let Some(cursor) = next {
            let Reply::Connections(page) =
                self.call(Request::Inspect(Inspect::Connections(cursor)))?
            else {
                return Err(Error::unfitting());
            };
            connections.extend(page.connections);
            next = page.next;
        }
        Ok(connections)
    }

    /// Prepares for process exit: transmits deferred posts. If the RNIC is in this process, closes all connections
    /// gracefully, and waits up to `timeout` for the peers to acknowledge the data.
    fn drain(&self, _timeout: Duration) {}

    /// Waits as [`Self::drain`] does, but only for connections that are already closing.
    fn linger(&self, _timeout: Duration) {}
}
