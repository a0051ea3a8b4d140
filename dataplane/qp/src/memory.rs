//! A QP's access to registered memory: its own SGEs, the peer's rkeys, binds and invalidations.

use rnic_queues::{
    Access, AccessError, Bind, DeferredBytes, Invalidator, MAX_INLINE, MemoryTable, QpSpec,
    ReadAhead, Remote, ScatterState, SegmentEnd, SendWqe, Sge, Span, Stag,
};

use crate::{AtomicOperation, QpError, RemoteAccess, RemoteOperation, SgeError, WqeError};

/// The length of an atomic's operand and result.
const ATOMIC_LEN: u32 = 8;

/// Registered memory as one QP may access it. Every method checks the PD, the flags and the bounds.
#[derive(Clone, Copy)]
pub struct QpMemory<'a> {
    table: &'a MemoryTable,
    spec: &'a QpSpec,
}

/// Accesses that the peer requests.
impl<'a> QpMemory<'a> {
    #[inline(always)]
    pub(crate) fn new(table: &'a MemoryTable, spec: &'a QpSpec) -> Self {
        Self { table, spec }
    }

    /// Checks `access` against the QP's access flags and its rkey, then calls `perform` on the range.
    #[inline(always)]
    pub fn with_remote_access<T>(
        self,
        access: RemoteAccess,
        perform: impl FnOnce(Span) -> Result<T, AccessError>,
    ) -> Result<T, QpError> {
        let required = access.operation.required_access();
        if !self.spec.access.contains(required) {
            return Err(QpError::RemoteAccessDisabled(access));
        }
        let to_error = |cause| QpError::RemoteAccess { access, cause };
        let (Remote { stag, offset }, len) = (access.target, access.len.into());
        let span = (self.table).resolve(stag, offset, len, required, self.spec.access_context());
        perform(span.map_err(to_error)?).map_err(to_error)
    }

    /// Stores `deferred` and then `payload` at `start`, for one segment of the peer's Write.
    #[inline(always)]
    pub fn write_segment(
        self,
        start: Remote,
        deferred: &mut DeferredBytes,
        payload: &[u8],
        end: SegmentEnd,
    ) -> Result<(), QpError> {
        let len = deferred.len() + payload.len();
        self.with_remote_access(
            RemoteAccess::new(RemoteOperation::Write, start, len as u32),
            #[inline(always)]
            |span| (self.table.buffers()).write_segment(self.spec.id, span, deferred, payload, end),
        )
    }

    /// Applies `operation` to the word at `target`, and returns the word's previous value.
    #[inline]
    pub fn execute_atomic(
        self,
        target: Remote,
        operation: AtomicOperation,
    ) -> Result<u64, QpError> {
        let access = RemoteAccess::new(RemoteOperation::Atomic, target, ATOMIC_LEN);
        // As on InfiniBand, this error takes precedence over an invalid rkey.
        if !target.offset.is_multiple_of(ATOMIC_LEN.into()) {
            let cause = AccessError::Misaligned;
            return Err(QpError::RemoteAccess { access, cause });
        }
        self.with_remote_access(access, |word| {
            (self.table).update_word(word, |old| operation.apply(old))
        })
    }

    /// Checks that the peer may invalidate `rkey`.
    #[inline]
    pub fn check_remote_invalidate(self, rkey: Stag) -> Result<(), QpError> {
        (self.table)
            .check_invalidate(rkey, self.spec.access_context(), Invalidator::Peer)
            .map_err(|cause| QpError::RemoteInvalidate { rkey, cause })
    }

    /// Invalidates `rkey` for the peer's Send with Invalidate.
    #[inline]
    pub fn invalidate_remote(self, rkey: Stag) -> Result<(), QpError> {
        (self.table)
            .invalidate(rkey, self.spec.access_context(), Invalidator::Peer)
            .map_err(|cause| QpError::RemoteInvalidate { rkey, cause })
    }
}

/// Accesses for local WQEs.
impl<'a> QpMemory<'a> {
    /// Checks that every SGE of `wqe` lies in an MR with the `required` flags.
    #[inline]
    pub fn check_sges(self, wqe: &SendWqe, required: Access) -> Result<(), WqeError> {
        (self.table)
            .check(wqe.sges(), required, self.spec.access_context())
            .map_err(|cause| self.diagnose_send_wqe(wqe, required, cause))
    }

    /// Checks that the SGEs of `wqe` have the length of an atomic's result.
    pub fn check_atomic_result_len(wqe: &SendWqe) -> Result<(), WqeError> {
        match wqe.len {
            ATOMIC_LEN => Ok(()),
            len => Err(WqeError::AtomicLength(len)),
        }
    }

    /// Fills `output` with the payload of `wqe` from `offset` on. The range must lie within the payload.
    #[inline(always)]
    pub fn gather_payload(
        self,
        read_ahead: &mut ReadAhead,
        wqe: &SendWqe,
        offset: u32,
        output: &mut [u8],
    ) -> Result<(), WqeError> {
        let table = self.table;
        if table.has_foreign_mrs() && wqe.sges().any(|sge| table.is_foreign_mr(sge.lkey)) {
            self.gather_foreign_payload(read_ahead, *wqe, offset, output)
        } else {
            wqe.read(table, offset, output, self.spec.access_context())
        }
        .map_err(|cause| self.diagnose_send_wqe(wqe, Access::empty(), cause))
    }

    /// Returns up to `max_len` bytes of the payload of `wqe` from `offset` on, within one SGE. Returns
    /// `None` for inline data, another process's private memory or a failed access check, all of
    /// which [`Self::gather_payload`] handles.
    #[inline]
    pub fn find_local_payload(
        self,
        wqe: &SendWqe,
        mut offset: u32,
        max_len: u32,
    ) -> Option<Span<'a>> {
        let sge = wqe.sges().find(|sge| {
            let skipped = offset.checked_sub(sge.len);
            offset = skipped.unwrap_or(offset);
            skipped.is_none()
        })?;
        let address = sge.addr.checked_add(offset.into())?;
        let (len, access_context) = (max_len.min(sge.len - offset), self.spec.access_context());
        let span = (self.table).resolve(
            sge.lkey,
            address,
            len.into(),
            Access::empty(),
            access_context,
        );
        span.ok().filter(|span| !span.is_foreign())
    }

    /// Uses the copy in `wqe` or the bytes in `read_ahead`, to avoid a system call.
    #[inline(never)]
    fn gather_foreign_payload(
        self,
        read_ahead: &mut ReadAhead,
        wqe: SendWqe,
        offset: u32,
        output: &mut [u8],
    ) -> Result<(), AccessError> {
        let (table, access_context) = (self.table, self.spec.access_context());
        table.check_gather(wqe.sges(), offset, output.len(), access_context)?;
        if wqe.has_copy() {
            return wqe.read_from_slot(offset, output);
        }
        if wqe.len as usize <= MAX_INLINE {
            self.spec.send.request_payload_copies();
        }
        let start = wqe.sges().next().unwrap_or_default().addr;
        let position = (start.wrapping_add(offset.into()), wqe.len - offset);
        (table.buffers()).read_segment(read_ahead, position, output, |skip, output| {
            table.gather(wqe.sges(), offset + skip, output, access_context)
        })
    }

    /// Stores one segment of an inbound message at `offset` in `sges`.
    #[inline(always)]
    pub fn scatter_segment(
        self,
        state: &mut ScatterState,
        sges: impl Iterator<Item = Sge> + Clone,
        offset: u32,
        payload: &[u8],
        is_last: bool,
    ) -> Result<(), SgeError> {
        let memory = (self.table, self.spec.access_context());
        state
            .place_segment(memory, sges.clone(), offset, payload, is_last)
            .map_err(|cause| self.find_failed_sge(sges, Access::LOCAL_WRITE, cause))
    }

    /// Stores the segments that [`Self::scatter_segment`] has buffered.
    pub fn flush_scatter_buffer(
        self,
        state: &mut ScatterState,
        sges: impl Iterator<Item = Sge> + Clone,
    ) -> Result<(), SgeError> {
        state
            .flush_buffer((self.table, self.spec.access_context()), sges.clone())
            .map_err(|cause| self.find_failed_sge(sges, Access::LOCAL_WRITE, cause))
    }

    /// Stores the result of an atomic in the SGEs of `wqe`, in host byte order.
    #[inline]
    pub fn store_atomic_result(self, wqe: &SendWqe, value: u64) -> Result<(), WqeError> {
        (self.table)
            .scatter(
                wqe.sges(),
                0,
                &value.to_ne_bytes(),
                self.spec.access_context(),
            )
            .map_err(|cause| self.diagnose_send_wqe(wqe, Access::LOCAL_WRITE, cause))
    }

    /// Executes a Bind WQE.
    pub fn bind_window(self, bind: &Bind) -> Result<(), WqeError> {
        (self.table)
            .bind(bind, self.spec.access_context())
            .map_err(|cause| WqeError::Bind {
                rkey: bind.window,
                lkey: bind.region,
                address: bind.addr,
                len: bind.len,
                cause,
            })
    }

    /// Invalidates `rkey` for a Local Invalidate or Read with Invalidate WQE.
    pub fn invalidate_local(self, rkey: Stag) -> Result<(), WqeError> {
        (self.table)
            .invalidate(rkey, self.spec.access_context(), Invalidator::Local)
            .map_err(|cause| WqeError::Invalidate { rkey, cause })
    }

    #[inline(always)]
    fn diagnose_send_wqe(self, wqe: &SendWqe, required: Access, cause: AccessError) -> WqeError {
        WqeError::Sge(self.find_failed_sge(wqe.sges(), required, cause))
    }

    /// Repeats the checks to find the SGE that failed with `cause`, so that the data path need not
    /// track it. An error in the copy itself identifies an SGE only if there is just one.
    #[cold]
    fn find_failed_sge(
        self,
        sges: impl Iterator<Item = Sge> + Clone,
        required_access: Access,
        cause: AccessError,
    ) -> SgeError {
        let mut sges = sges.filter(|sge| sge.len > 0);
        let is_single = sges.clone().count() == 1;
        let access_context = self.spec.access_context();
        let sge = sges.find(|&sge| {
            is_single || self.table.check([sge], required_access, access_context) == Err(cause)
        });
        SgeError {
            sge,
            required_access,
            cause,
        }
    }
}
