//! The tracker's records of MRs and of posted work requests.

use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use rnic_api::raw::{Opcode, Sge};

use super::checksum::compute_checksum;
use crate::call_site::CallSite;
use crate::mappings::RegionHandle;
use crate::tools::valgrind;

/// A registered MR.
pub struct Region {
    pub lkey: u32,
    pub iova: u64,
    pub addresses: Range<usize>,
    pub handle: RegionHandle,
}

/// An SGE that lies within its MR.
pub struct Buffer {
    pub region: Rc<Region>,
    pub addresses: Range<usize>,
}

impl Buffer {
    /// Returns `None` if `sge` is empty, or outside `region`.
    #[inline]
    pub fn new(region: &Rc<Region>, sge: &Sge) -> Option<Self> {
        let offset = usize::try_from(sge.addr.checked_sub(region.iova)?).ok()?;
        let start = region.addresses.start.checked_add(offset)?;
        let end = start.checked_add(sge.len as usize)?;
        (start < end && end <= region.addresses.end).then(|| Self {
            region: region.clone(),
            addresses: start..end,
        })
    }

    /// Returns `None` if the memory may not be readable.
    #[inline]
    pub fn compute_checksum(&self) -> Option<u64> {
        let start = std::ptr::with_exposed_provenance(self.addresses.start);
        // SAFETY: the bytes are within the MR, whose mapping stays unchanged during the closure.
        let compute = || unsafe { compute_checksum(start, self.addresses.len()) };
        let checksum = self.region.handle.read_memory(compute)?;
        // It may depend on padding bytes.
        valgrind::mark_defined((&raw const checksum).expose_provenance(), 8);
        // SAFETY: this is a local variable. The load must follow the request above.
        Some(unsafe { (&raw const checksum).read_volatile() })
    }
}

/// One SGE of a posted work request. A request without an SGE has one entry too.
pub struct Entry {
    pub wr_id: u64,
    pub opcode: Opcode,
    pub site: CallSite,
    pub buffer: Option<Buffer>,
    pub is_signaled: bool,
    /// Whether this is the request's last entry.
    pub is_last: bool,
    /// For a source buffer: its checksum at the post.
    pub checksum: Option<u64>,
    /// For a send work request: the QP's remote access epoch before the post.
    pub epoch: u64,
    /// For a receive: the start of its range in the `ReceiveMap`, if it has one.
    pub map_key: Option<usize>,
}

impl Entry {
    /// Whether the RNIC stores into the buffer.
    pub fn is_destination(&self) -> bool {
        !matches!(self.opcode, Opcode::Send | Opcode::Write)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} with wr_id {} ({:#x})",
            self.opcode, self.wr_id, self.wr_id
        )?;
        if let Some(Buffer { addresses, .. }) = &self.buffer {
            write!(f, ", {} bytes at {:#x}", addresses.len(), addresses.start)?;
        }
        write!(f, "\n    posted by {}", self.site)
    }
}
