//! MRs and MWs, with the rules for access, bind and invalidation.
//!
//! The tables of all shards share each entry. Only an entry that is bound to one QP can be
//! invalidated, so no other shard can be copying through it at that time. A type 1 MW can be
//! rebound while other shards use it, so MWs have a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use parking_lot::{RecursiveRwLock, RecursiveRwLockReadGuard};

use super::{Access, AccessContext, AccessError, Invalidator, Memory, Span};
use crate::{Bind, PdId, QpId, Stag};

/// The type of an MW, which determines the QPs that may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum WindowKind {
    /// A type 1 MW, valid for every QP of the PD. A bind replaces the previous one, and a
    /// zero-length bind unbinds the MW. It cannot be invalidated.
    Domain,
    /// A type 2 MW, valid only for the QP that bound it. It must be invalidated before the next
    /// bind.
    Stream,
}

/// The MR or MW that an STag's index identifies.
#[derive(Debug)]
pub struct StagEntry {
    stag: Stag,
    pd: PdId,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Region(Region),
    Window(WindowKind, RecursiveRwLock<Option<Binding>>),
}

#[derive(Debug)]
struct Region {
    range: AccessRange,
    memory: Memory,
    valid: AtomicBool,
    window_count: AtomicU32,
}

/// The range of tagged offsets that an STag covers, with its access flags and its QP, if any.
#[derive(Debug)]
struct AccessRange {
    stag: Stag,
    base: u64,
    len: u64,
    access: Access,
    stream: Option<QpId>,
}

/// The state of a bound MW. It is counted in the MR's `window_count` until it is dropped.
#[derive(Debug)]
struct Binding {
    range: AccessRange,
    region: Arc<StagEntry>,
    /// The byte offset of the MW in the MR's memory.
    offset: u64,
}

impl StagEntry {
    /// Creates an MR whose first byte has the tagged offset `iova`.
    ///
    /// If `stream` is set, only that QP may use the MR, and it can be invalidated. Otherwise every
    /// QP of the PD may use it, and it is valid until it is removed.
    pub fn new_mr(
        stag: Stag,
        pd: PdId,
        memory: Memory,
        iova: u64,
        access: Access,
        stream: Option<QpId>,
    ) -> Arc<Self> {
        let range = AccessRange {
            stag,
            base: iova,
            len: memory.len() as u64,
            access,
            stream,
        };
        let region = Region {
            range,
            memory,
            valid: true.into(),
            window_count: 0.into(),
        };
        Arc::new(Self {
            stag,
            pd,
            kind: Kind::Region(region),
        })
    }

    /// Creates an unbound MW.
    pub fn new_mw(stag: Stag, pd: PdId, kind: WindowKind) -> Arc<Self> {
        Arc::new(Self {
            stag,
            pd,
            kind: Kind::Window(kind, RecursiveRwLock::new(None)),
        })
    }

    /// The STag that the entry was created with. A bound MW's key may differ.
    #[inline]
    pub fn stag(&self) -> Stag {
        self.stag
    }

    /// The entry's PD.
    pub fn pd(&self) -> PdId {
        self.pd
    }

    /// The number of MWs bound to this MR.
    pub fn count_bound_windows(&self) -> u32 {
        self.as_region()
            .map_or(0, |region| region.window_count.load(Relaxed))
    }

    /// Unbinds this MW. Does nothing for an MR.
    pub fn unbind(&self) {
        if let Kind::Window(_, binding) = &self.kind {
            *binding.write() = None;
        }
    }

    /// Invalidates this entry if it is bound to `qp`, after which the QP number can be reused.
    pub fn unbind_from(&self, qp: QpId) {
        match &self.kind {
            Kind::Region(region) if region.range.stream == Some(qp) => {
                region.valid.store(false, Relaxed)
            }
            Kind::Region(_) => {}
            Kind::Window(_, binding) => {
                binding
                    .write()
                    .take_if(|binding| binding.range.stream == Some(qp));
            }
        }
    }

    /// Checks `request` and returns its bytes. `find` looks up an MW's MR in the caller's table, so
    /// that access through the MW fails once the MR has been removed.
    #[inline(always)]
    pub(super) fn resolve<'a>(
        &'a self,
        request: AccessRequest,
        access_context: AccessContext,
        shard: usize,
        find: impl FnOnce(Stag) -> Result<&'a Self, AccessError>,
    ) -> Result<Span<'a>, AccessError> {
        match &self.kind {
            Kind::Region(region) => {
                self.check_ownership(region.get_valid_range()?, request.stag, access_context)?;
                region.begin_access(shard, region.range.check_access(request)?, request)
            }
            Kind::Window(_, binding) => {
                self.resolve_window(binding, request, access_context, shard, find)
            }
        }
    }

    #[inline(never)]
    fn resolve_window<'a>(
        &self,
        binding: &'a RecursiveRwLock<Option<Binding>>,
        request: AccessRequest,
        access_context: AccessContext,
        shard: usize,
        find: impl FnOnce(Stag) -> Result<&'a Self, AccessError>,
    ) -> Result<Span<'a>, AccessError> {
        let binding_guard = binding.read();
        let binding = binding_guard.as_ref().ok_or(AccessError::InvalidStag)?;
        self.check_ownership(&binding.range, request.stag, access_context)?;
        if !request.required.intersects(Access::REMOTE) {
            return Err(AccessError::Rights);
        }
        let offset = binding.offset + binding.range.check_access(request)?;
        let entry = find(binding.region.stag)?;
        match entry.as_region() {
            Some(region) if std::ptr::eq(entry, &*binding.region) => Ok(region
                .begin_access(shard, offset, request)?
                .with_window_lock(RecursiveRwLockReadGuard::map(binding_guard, |_| &()))),
            _ => Err(AccessError::InvalidStag),
        }
    }

    /// Whether this is an MR that has been invalidated.
    pub fn is_invalidated(&self) -> bool {
        (self.as_region()).is_some_and(|region| !region.valid.load(Relaxed))
    }

    /// Whether this is an MR in another process's private memory.
    pub(super) fn is_foreign(&self) -> bool {
        (self.as_region()).is_some_and(|region| region.memory.is_foreign())
    }

    /// Whether this is a type 1 MW.
    pub fn is_domain_window(&self) -> bool {
        matches!(self.kind, Kind::Window(WindowKind::Domain, _))
    }

    /// Binds this MW to `region`. Blocks until copies through the MW finish.
    pub fn bind(
        &self,
        bind: &Bind,
        region: Option<&Arc<Self>>,
        access_context: AccessContext,
    ) -> Result<(), AccessError> {
        self.check_pd(access_context)?;
        let Kind::Window(kind, binding) = &self.kind else {
            return Err(AccessError::CannotBind);
        };
        let mut binding = binding.write();
        let stream = match kind {
            WindowKind::Domain if bind.len == 0 => {
                *binding = None;
                return Ok(());
            }
            WindowKind::Domain => None,
            WindowKind::Stream if binding.is_some() || bind.len == 0 => {
                return Err(AccessError::CannotBind);
            }
            WindowKind::Stream => Some(access_context.qp),
        };
        *binding = Some(Binding::new(
            bind,
            region.ok_or(AccessError::InvalidStag)?,
            stream,
            access_context,
        )?);
        Ok(())
    }

    pub(super) fn check_invalidate(
        &self,
        stag: Stag,
        access_context: AccessContext,
        invalidator: Invalidator,
    ) -> Result<(), AccessError> {
        let check = |range: Option<&AccessRange>| match (range, invalidator) {
            (None, Invalidator::Local) => self.check_pd(access_context),
            (None, Invalidator::Peer) => Err(AccessError::InvalidStag),
            (Some(range), _) => {
                self.check_ownership(range, stag, access_context)?;
                if range.stream.is_none() || self.count_bound_windows() > 0 {
                    Err(AccessError::CannotInvalidate)
                } else if invalidator == Invalidator::Peer
                    && !range.access.intersects(Access::REMOTE)
                {
                    Err(AccessError::Rights)
                } else {
                    Ok(())
                }
            }
        };
        match &self.kind {
            Kind::Region(_) if stag != self.stag => Err(AccessError::InvalidStag),
            Kind::Region(region) => check(region.get_valid_range().ok()),
            Kind::Window(WindowKind::Domain, _) => self
                .check_pd(access_context)
                .and(Err(AccessError::CannotInvalidate)),
            Kind::Window(WindowKind::Stream, binding) => {
                check(binding.read().as_ref().map(|binding| &binding.range))
            }
        }
    }

    #[inline]
    fn as_region(&self) -> Option<&Region> {
        match &self.kind {
            Kind::Region(region) => Some(region),
            Kind::Window(..) => None,
        }
    }

    #[inline]
    fn check_pd(&self, access_context: AccessContext) -> Result<(), AccessError> {
        if self.pd == access_context.pd {
            Ok(())
        } else {
            Err(AccessError::WrongDomain)
        }
    }

    #[inline]
    fn check_ownership(
        &self,
        range: &AccessRange,
        stag: Stag,
        access_context: AccessContext,
    ) -> Result<(), AccessError> {
        if range.stag != stag {
            return Err(AccessError::InvalidStag);
        }
        self.check_pd(access_context)?;
        if range
            .stream
            .is_some_and(|stream| stream != access_context.qp)
        {
            return Err(AccessError::WrongStream);
        }
        Ok(())
    }
}

/// The parameters of one memory access.
#[derive(Clone, Copy)]
pub(super) struct AccessRequest {
    pub stag: Stag,
    pub addr: u64,
    pub len: u64,
    pub required: Access,
}

impl AccessRange {
    /// Checks the access flags and bounds of a request, and returns its offset from `base`.
    #[inline]
    fn check_access(
        &self,
        AccessRequest {
            addr,
            len,
            required,
            ..
        }: AccessRequest,
    ) -> Result<u64, AccessError> {
        if !self.access.contains(required) {
            return Err(AccessError::Rights);
        }
        if addr.checked_add(len).is_none() {
            return Err(AccessError::Wraps);
        }
        let Some(offset) = addr.checked_sub(self.base) else {
            return Err(AccessError::BeforeStart {
                by: self.base - addr,
            });
        };
        if offset + len > self.len {
            return Err(AccessError::PastEnd {
                by: offset + len - self.len,
            });
        }
        Ok(offset)
    }
}

impl Region {
    #[inline]
    fn get_valid_range(&self) -> Result<&AccessRange, AccessError> {
        if self.valid.load(Relaxed) {
            Ok(&self.range)
        } else {
            Err(AccessError::InvalidStag)
        }
    }

    #[inline(always)]
    fn begin_access(
        &self,
        shard: usize,
        offset: u64,
        request: AccessRequest,
    ) -> Result<Span<'_>, AccessError> {
        let writes = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let range = (offset as usize, request.len as usize);
        self.memory
            .begin_access(shard, range, request.required.intersects(writes))
    }
}

impl Binding {
    fn new(
        bind: &Bind,
        entry: &Arc<StagEntry>,
        stream: Option<QpId>,
        access_context: AccessContext,
    ) -> Result<Self, AccessError> {
        let region = entry.as_region().ok_or(AccessError::CannotBind)?;
        entry.check_ownership(region.get_valid_range()?, bind.region, access_context)?;
        if region.range.stream.is_some() && stream.is_none() {
            return Err(AccessError::CannotBind);
        }
        let mut required = Access::BIND;
        required.set(
            Access::LOCAL_WRITE,
            bind.access
                .intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
        );
        let offset = region.range.check_access(AccessRequest {
            stag: bind.region,
            addr: bind.addr,
            len: bind.len,
            required,
        })?;
        let range = AccessRange {
            stag: bind.window,
            base: if bind.access.contains(Access::ZERO_BASED) {
                0
            } else {
                bind.addr
            },
            len: bind.len,
            access: bind.access & Access::REMOTE,
            stream,
        };
        region.window_count.fetch_add(1, Relaxed);
        Ok(Self {
            range,
            region: Arc::clone(entry),
            offset,
        })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let Some(region) = self.region.as_region() {
            region.window_count.fetch_sub(1, Relaxed);
        }
    }
}
