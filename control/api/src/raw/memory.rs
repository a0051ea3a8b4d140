//! Protection domains, memory regions, memory windows and shared allocations.

use std::sync::Arc;

use rnic_protocol::{MemoryRange, MrAttributes, Reply, Request, Result};
use rnic_queues::{Access, PdId, QpId, Remote, Sge, SharedMemory, Stag, WindowKind};

use super::client::{Client, reply};
use super::{RegionGuard, Rnic};

/// A protection domain (PD). Its QPs can access only its own MRs and MWs.
#[derive(Clone)]
pub struct Pd(Arc<PdInner>);

struct PdInner {
    client: Arc<Client>,
    id: PdId,
    /// The handle that owns the PD, if this is an alias.
    owner: Option<Pd>,
}

/// Optional attributes of an MR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegionOptions {
    /// The tagged offset of its first byte. By default that is its address, or 0 with
    /// [`Access::ZERO_BASED`].
    pub iova: Option<u64>,
    /// The only QP that may access the MR. Only such an MR can be invalidated.
    pub stream: Option<QpId>,
}

impl Rnic {
    /// Creates a PD.
    pub fn create_pd(&self) -> Result<Pd> {
        let id = reply!(self.0.call(Request::CreatePd), Pd(id));
        let client = self.0.clone();
        Ok(Pd(Arc::new(PdInner {
            client,
            id,
            owner: None,
        })))
    }

    /// Allocates zeroed shared memory, which an RNIC in another process accesses without system
    /// calls. Each allocation holds a file descriptor, so prefer few large ones.
    pub fn allocate(&self, len: usize) -> Result<Allocation> {
        let mapping = SharedMemory::create(len.max(1))?;
        self.0.allocations.insert(mapping.clone());
        let client = self.0.clone();
        Ok(Allocation {
            client,
            mapping,
            len,
        })
    }
}

impl Pd {
    /// The PD's ID.
    pub fn id(&self) -> PdId {
        self.0.id
    }

    /// Whether another object or handle refers to this PD.
    pub fn in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Returns another handle of this PD, whose [`in_use`](Self::in_use) counts only the objects
    /// that are created through it.
    pub fn create_alias(&self) -> Self {
        Self(Arc::new(PdInner {
            client: self.client().clone(),
            id: self.id(),
            owner: Some(self.clone()),
        }))
    }

    /// The RNIC that this PD belongs to.
    pub fn rnic(&self) -> Rnic {
        Rnic(self.client().clone())
    }

    #[inline]
    pub(super) fn client(&self) -> &Arc<Client> {
        &self.0.client
    }

    /// Registers `len` bytes, whose tagged offsets are their addresses.
    ///
    /// # Safety
    ///
    /// The range must stay mapped until the MR is dropped, and writable if `access` allows writes.
    /// No reference may cover bytes while a peer or a posted work request can modify them.
    pub unsafe fn register(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        // SAFETY: `register_with` has the same requirements on the range as this function.
        unsafe { self.register_with(start, len, access, &RegionOptions::default()) }
    }

    /// Registers `len` bytes.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub unsafe fn register_with(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
        options: &RegionOptions,
    ) -> Result<Region> {
        let iova = options
            .iova
            .unwrap_or(match access.contains(Access::ZERO_BASED) {
                true => 0,
                false => start.addr() as u64,
            });
        let region = MrAttributes {
            pd: self.id(),
            iova,
            access,
            stream: options.stream,
            is_guarded: false,
            replaces: None,
            reserved_stag: None,
        };
        // SAFETY: the caller keeps the bytes mapped, and dropping the key deregisters them.
        let key = self.create_key(unsafe { self.request_registration(region, start, len) })?;
        Ok(Region { key, iova, len })
    }

    /// Registers `len` bytes that need not stay mapped. The first has the tagged offset `iova`.
    ///
    /// If `replaced` holds an MR, the new MR replaces it and keeps its STag, and `replaced` is
    /// `None` on success.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), except for pages that the guard has restricted.
    pub unsafe fn register_guarded(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
        iova: u64,
        replaced: &mut Option<Region>,
    ) -> Result<(Region, RegionGuard)> {
        if let Some(replaced) = replaced {
            self.client()
                .check_same(replaced.key.pd.client(), "region")?;
        }
        let region = MrAttributes {
            pd: self.id(),
            iova,
            access,
            stream: None,
            is_guarded: true,
            replaces: replaced.as_ref().map(Region::stag),
            reserved_stag: None,
        };
        // SAFETY: the caller keeps unrestricted pages mapped, and dropping the key deregisters them.
        let reply = unsafe { self.request_registration(region, start, len) };
        let (stag, layout) = reply!(reply, GuardedMr(stag, layout));
        let key = match replaced.take() {
            Some(Region { mut key, .. }) => {
                key.pd = self.clone();
                key
            }
            None => Key {
                pd: self.clone(),
                stag,
            },
        };
        Ok((
            Region { key, iova, len },
            RegionGuard::new(self.client(), layout)?,
        ))
    }

    /// # Safety
    ///
    /// The range must stay accessible, with the access flags of `region`, until it is deregistered.
    unsafe fn request_registration(
        &self,
        region: MrAttributes,
        start: *mut u8,
        len: usize,
    ) -> Result<Reply> {
        let shared = self.client().allocations.find_containing(start.addr(), len);
        self.client().check_running()?;
        // SAFETY: the caller keeps the bytes accessible.
        unsafe {
            self.client()
                .control
                .register_mr(region, MemoryRange { start, len, shared })
        }
    }

    /// Creates an MW, which [`SendOp::Bind`](super::SendOp::Bind) binds to an MR.
    pub fn create_window(&self, kind: WindowKind) -> Result<Window> {
        let reply = self.client().call(Request::CreateMw(self.id(), kind));
        self.create_key(reply).map(Window)
    }

    fn create_key(&self, reply: Result<Reply>) -> Result<Key> {
        let (pd, stag) = (self.clone(), reply!(reply, Stag(stag)));
        Ok(Key { pd, stag })
    }
}

impl PartialEq for Pd {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for PdInner {
    fn drop(&mut self) {
        if self.owner.is_none() {
            self.client.destroy_object(Request::DestroyPd(self.id));
        }
    }
}

/// An STag that is deregistered on drop.
struct Key {
    pd: Pd,
    stag: Stag,
}

impl Drop for Key {
    fn drop(&mut self) {
        self.pd
            .client()
            .destroy_object(Request::Deregister(self.stag));
    }
}

/// A memory region (MR). After it is dropped, the RNIC no longer accesses its memory.
pub struct Region {
    key: Key,
    iova: u64,
    len: usize,
}

impl Region {
    /// The STag, which is both the lkey and the rkey.
    #[inline]
    pub fn stag(&self) -> Stag {
        self.key.stag
    }

    /// The tagged offset of its first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.iova
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns an SGE for `len` bytes at `offset`. The RNIC checks the bounds.
    #[inline]
    pub fn sge(&self, offset: usize, len: u32) -> Sge {
        let Remote {
            stag: lkey,
            offset: addr,
        } = self.remote(offset);
        Sge { addr, len, lkey }
    }

    /// Returns the rkey and tagged offset with which a peer addresses the byte at `offset`.
    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote {
            stag: self.stag(),
            offset: self.iova.wrapping_add(offset as u64),
        }
    }

    /// Whether any MW is bound to this MR. Once the MR is dropped, accesses through those MWs fail.
    pub fn has_windows(&self) -> bool {
        let reply = self.key.pd.client().call(Request::HasBoundMws(self.stag()));
        matches!(reply, Ok(Reply::Flag(true)))
    }
}

/// A memory window.
pub struct Window(Key);

impl Window {
    /// The STag that the MW had before its first bind. Binds change only its key byte.
    pub fn stag(&self) -> Stag {
        self.0.stag
    }
}

/// Memory from [`Rnic::allocate`]. Any part of it can be registered.
pub struct Allocation {
    client: Arc<Client>,
    mapping: Arc<SharedMemory>,
    len: usize,
}

impl Allocation {
    /// The start address, which is page-aligned.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.client.allocations.remove(&self.mapping);
    }
}
