//! PDs, MRs and MWs.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use rnic_api::raw::{self, Access, ObjectKind, WindowKind};

use crate::call::{self, Error, Result, require};
use crate::check;
use crate::device::Context;
use crate::mappings::{self, IndexedRegion};
use crate::object::{LiveObject, Object, Owned, field, require_unused};
use crate::process::Process;
use crate::sys::*;
use crate::tools::valgrind;

/// Access flags that a device may ignore.
const OPTIONAL_ACCESS_FLAGS: c_uint = IBV_ACCESS_HUGETLB | IB_UVERBS_ACCESS_OPTIONAL_RANGE;

pub struct PdState {
    pub raw: raw::Pd,
    pub process: &'static Process,
    /// Present in a parent domain that has a thread domain.
    pub _thread_domain: Option<Arc<()>>,
    /// Absent in the default PD of the CM, which the program does not deallocate.
    pub _live: Option<LiveObject>,
}

pub type Pd = Object<ibv_pd, PdState>;

impl Pd {
    pub fn new<'a>(context: &Context, is_cm_default: bool) -> Result<&'a Self> {
        let process = context.process;
        let raw = process.rnic.create_pd()?;
        let c = ibv_pd {
            context: context.as_c(),
            handle: raw.id().0,
        };
        let state = PdState {
            raw,
            process,
            _thread_domain: None,
            _live: (!is_cm_default).then(|| LiveObject::new(process, ObjectKind::Pd)),
        };
        Ok(Self::create(c, state))
    }

    pub fn context(&self) -> &Context {
        // SAFETY: the program keeps a context open while it uses the context's PDs.
        unsafe { &*field!(self, context).get().cast() }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: &Context) -> *mut ibv_pd {
    call::return_pointer("ibv_alloc_pd", || Ok(Pd::new(context, false)?.as_c()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Owned<Pd>) -> c_int {
    call::return_errno("ibv_dealloc_pd", || {
        require_unused(pd.get()?.raw.in_use(), "an object that was created with it")?;
        pd.free();
        Ok(())
    })
}

pub fn parse_access_flags(flags: c_uint) -> Result<Access> {
    if flags & IBV_ACCESS_ON_DEMAND != 0 {
        return Err(Error::unsupported("on-demand paging"));
    }
    let known = u8::try_from(flags & !OPTIONAL_ACCESS_FLAGS).ok();
    (known.and_then(Access::from_bits))
        .ok_or_else(|| Error::invalid(format_args!("unknown access flags in {flags:#x}")))
}

/// The arguments of a registration.
#[derive(Clone, Copy)]
struct MrAttributes {
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
}

struct Registration {
    _live: LiveObject,
    /// `None` only if a re-registration has failed halfway. It is dropped before `entry`.
    region: Option<raw::Region>,
    entry: IndexedRegion,
    attributes: MrAttributes,
    process: &'static Process,
}

impl Registration {
    fn require_no_window(&self) -> Result<()> {
        require_unused(
            self.region.as_ref().is_some_and(raw::Region::has_windows),
            "a bound MW",
        )
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.entry.close();
    }
}

type Mr = Object<ibv_mr, Mutex<Registration>>;

/// Populates the pages. Like pinning, this detects unmapped or read-only memory, and avoids page faults
/// on the data path.
fn populate_pages(addr: *mut c_void, length: usize, access: Access) -> Result<()> {
    let (advice, permission) = match access.contains(Access::LOCAL_WRITE) {
        true => (libc::MADV_POPULATE_WRITE, "writable"),
        false => (libc::MADV_POPULATE_READ, "readable"),
    };
    let page_offset = addr.addr() % rustix::param::page_size();
    match length == 0
        // SAFETY: this advice changes no contents, and the kernel checks the range.
        || unsafe {
            libc::madvise(
                addr.wrapping_byte_sub(page_offset),
                length.saturating_add(page_offset),
                advice,
            )
        } == 0
    {
        true => Ok(()),
        false => Err(Error::new(
            libc::EFAULT,
            format_args!(
                "the range at addr {addr:p} with length {length} is not entirely mapped and {permission}"
            ),
        )),
    }
}

/// Registers memory. If `replaced` is given, the new MR takes over its keys.
///
/// # Safety
/// The range is the program's memory, which no Rust reference covers.
unsafe fn register(
    pd: &Pd,
    attributes: MrAttributes,
    replaced: Option<&mut Registration>,
) -> Result<(ibv_mr, Registration)> {
    let MrAttributes {
        addr,
        length,
        iova,
        flags,
    } = attributes;
    let access = parse_access_flags(flags)?;
    require(
        access.contains(Access::LOCAL_WRITE)
            || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
        "IBV_ACCESS_REMOTE_WRITE and IBV_ACCESS_REMOTE_ATOMIC require IBV_ACCESS_LOCAL_WRITE",
    )?;
    populate_pages(addr, length, access)?;
    let iova = if access.contains(Access::ZERO_BASED) {
        0
    } else {
        iova
    };
    mappings::install_hooks();
    let replaced = match replaced {
        Some(replaced) => {
            replaced.entry.close();
            &mut replaced.region
        }
        None => &mut None,
    };
    // SAFETY: the range is mapped (`populate_pages`), and the hooks restrict it before that changes.
    let (region, guard) = unsafe {
        pd.raw
            .register_guarded(addr.cast(), length, access, iova, replaced)
    }?;
    let (stag, addresses) = (
        region.stag(),
        addr.addr()..addr.expose_provenance() + length,
    );
    let index = mappings::MR_INDEX.get(pd.process);
    let entry = index.insert(
        addresses.clone(),
        guard,
        check::is_enabled().then_some(stag.0),
    );
    if let Some(mut tracker) = check::lock_tracker(pd.process) {
        tracker.add_region(check::Region {
            lkey: stag.0,
            iova,
            addresses,
            handle: entry.handle(),
        });
        // No completion shows when a peer writes, and the dataplane's stores are in another process.
        let is_writable =
            access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC | Access::BIND);
        if is_writable && !pd.process.is_embedded {
            valgrind::mark_defined(addr.addr(), length);
        }
    }
    let c = ibv_mr {
        context: pd.context().as_c(),
        pd: pd.as_c(),
        addr,
        length,
        handle: stag.index(),
        lkey: stag.0,
        rkey: stag.0,
    };
    let region = Some(region);
    Ok((
        c,
        Registration {
            _live: LiveObject::new(pd.process, ObjectKind::Mr),
            region,
            entry,
            process: pd.process,
            attributes,
        },
    ))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    call::return_pointer("ibv_reg_mr", || {
        let attributes = MrAttributes {
            addr,
            length,
            iova,
            flags,
        };
        // SAFETY: ibv_reg_mr(3) takes the program's own memory.
        let (c, registration) = unsafe { register(pd, attributes, None) }?;
        Ok(Mr::create(c, Mutex::new(registration)).as_c())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the range is the program's memory, as ibv_reg_mr(3) requires.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    flags: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the range is the program's memory, as ibv_reg_mr(3) requires.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr as u64, flags) }
}

/// The lkey and rkey do not change.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: &Mr,
    change: c_uint,
    pd: Option<&Pd>,
    addr: *mut c_void,
    length: usize,
    flags: c_uint,
) -> c_int {
    let changes = |flag| change & flag != 0;
    // Checks that libibverbs makes return `ERR_INPUT`, and those that a device makes return `ERR_CMD`.
    let mut failure = IBV_REREG_MR_ERR_INPUT;
    let result = call::run_guarded("ibv_rereg_mr", || {
        require(
            !changes(!IBV_REREG_MR_FLAGS_SUPPORTED),
            format_args!("unknown flags in {change:#x}"),
        )?;
        let mut registration = mr.lock();
        let mut attributes = registration.attributes;
        if changes(IBV_REREG_MR_CHANGE_TRANSLATION) {
            require(
                !addr.is_null() && length > 0,
                "IBV_REREG_MR_CHANGE_TRANSLATION needs addr and length",
            )?;
            (attributes.addr, attributes.length, attributes.iova) = (addr, length, addr as u64);
        }
        if changes(IBV_REREG_MR_CHANGE_ACCESS) {
            attributes.flags = flags;
        } else {
            require(
                flags == 0,
                "access is set without IBV_REREG_MR_CHANGE_ACCESS",
            )?;
        }
        let pd = match changes(IBV_REREG_MR_CHANGE_PD) {
            true => pd,
            // SAFETY: a PD outlives its MRs.
            false => unsafe { Pd::from_c(field!(mr, pd).get()) },
        };
        let pd = pd.ok_or_else(|| Error::invalid("IBV_REREG_MR_CHANGE_PD needs a pd"))?;
        failure = IBV_REREG_MR_ERR_CMD;
        registration.require_no_window()?;
        if !changes(IBV_REREG_MR_CHANGE_TRANSLATION) && !registration.entry.is_mapped() {
            return Err(Error::new(
                libc::EFAULT,
                "the MR's memory has been unmapped",
            ));
        }
        // SAFETY: ibv_rereg_mr(3) takes the program's own memory.
        let (new, replacement) = unsafe { register(pd, attributes, Some(&mut registration)) }?;
        mr.c_struct().set(new);
        *registration = replacement;
        Ok(0)
    });
    result.unwrap_or(failure)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Owned<Mr>) -> c_int {
    call::return_errno("ibv_dereg_mr", || {
        let registration = mr.get()?.lock();
        registration.require_no_window()?;
        if let Some(mut tracker) = check::lock_tracker(registration.process) {
            tracker.remove_region(field!(mr.get()?, lkey).get());
        }
        drop(registration);
        mappings::report_accesses_to_freed_memory();
        mr.free();
        Ok(())
    })
}

pub struct MwState {
    pub raw: raw::Window,
    _live: LiveObject,
}

pub type Mw = Object<ibv_mw, MwState>;

pub extern "C" fn alloc_mw(pd: &Pd, kind: ibv_mw_type) -> *mut ibv_mw {
    call::return_pointer("ibv_alloc_mw", || {
        let window = pd.raw.create_window(match kind {
            IBV_MW_TYPE_1 => WindowKind::Domain,
            IBV_MW_TYPE_2 => WindowKind::Stream,
            _ => {
                return Err(Error::invalid(format_args!(
                    "type {kind} is not IBV_MW_TYPE_1 or IBV_MW_TYPE_2"
                )));
            }
        })?;
        let c = ibv_mw {
            context: pd.context().as_c(),
            pd: pd.as_c(),
            rkey: window.stag().0,
            handle: window.stag().index(),
            type_: kind,
        };
        let state = MwState {
            raw: window,
            _live: LiveObject::new(pd.process, ObjectKind::Mw),
        };
        Ok(Mw::create(c, state).as_c())
    })
}

pub extern "C" fn dealloc_mw(mw: Owned<Mw>) -> c_int {
    call::return_errno("ibv_dealloc_mw", || {
        mw.free();
        Ok(())
    })
}
