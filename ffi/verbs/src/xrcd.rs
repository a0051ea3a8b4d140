//! XRC domains. A domain is a PD without MRs, which contains the XRC receive QPs. It is private to
//! the process. Processes that open one file with `O_CREAT` get separate domains, which is enough for
//! programs such as `ibv_xsrq_pingpong`. Every call that depends on sharing fails.

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rnic_api::raw::{self, CqConfig};

use crate::call::{self, Error, Result, require};
use crate::device::Context;
use crate::object::{Object, Owned, field, require_unused};
use crate::process::{Process, ProcessLocal};
use crate::sys::*;

const SHARING: &str = "sharing an XRC domain between processes";

struct Domain {
    pd: raw::Pd,
    cq: raw::Cq,
    /// Keeps the inode number from being reused.
    _file: Option<OwnedFd>,
}

/// A device number and an inode number.
type FileId = (u64, u64);

/// The domains that are associated with a file.
static DOMAINS: ProcessLocal<Mutex<HashMap<FileId, Weak<Domain>>>> = ProcessLocal::new();

pub struct XrcdState {
    /// An alias of the domain's PD, so that it counts the objects of this handle.
    pub pd: raw::Pd,
    domain: Arc<Domain>,
}

pub type Xrcd = Object<ibv_xrcd, XrcdState>;

impl Xrcd {
    pub fn context(&self) -> &Context {
        // SAFETY: the program keeps a context open while it uses the context's XRC domains.
        unsafe { &*field!(self, context).get().cast() }
    }

    /// The CQ of the receive QPs' own queues, which stay empty.
    pub fn unused_cq(&self) -> &raw::Cq {
        &self.domain.cq
    }
}

fn create_domain(process: &Process, file: Option<OwnedFd>) -> Result<Arc<Domain>> {
    let config = CqConfig {
        depth: 1,
        ..CqConfig::default()
    };
    Ok(Arc::new(Domain {
        pd: process.rnic.create_pd()?,
        cq: process.rnic.create_cq(&config)?,
        _file: file,
    }))
}

fn open_domain_of_file(process: &'static Process, fd: c_int, oflags: c_int) -> Result<Arc<Domain>> {
    require(fd >= 0, format_args!("fd {fd} is negative, and not -1"))?;
    let to_error = |errno: rustix::io::Errno| {
        Error::new(errno.raw_os_error(), format_args!("fd {fd}: {errno}"))
    };
    // SAFETY: the program keeps `fd` open during the call. A closed one only makes the calls fail.
    let file = unsafe { BorrowedFd::borrow_raw(fd) };
    let status = rustix::fs::fstat(file).map_err(to_error)?;
    let key = (status.st_dev, status.st_ino);
    let mut domains = DOMAINS.get(process).lock();
    // The error numbers are Linux's.
    match domains.get(&key).and_then(Weak::upgrade) {
        Some(_) if oflags & libc::O_EXCL != 0 => Err(Error::silent(libc::EINVAL)),
        Some(domain) => Ok(domain),
        None if oflags & libc::O_CREAT == 0 => {
            Err(match process.rnic.open_xrc_file(key, None)? {
                true => Error::unsupported(SHARING),
                false => Error::new(
                    libc::EAGAIN,
                    "oflags lacks O_CREAT, and the file has no XRC domain",
                ),
            })
        }
        None => {
            let file = rustix::io::fcntl_dupfd_cloexec(file, 0).map_err(to_error)?;
            let domain = create_domain(process, Some(file))?;
            let is_open_elsewhere = process.rnic.open_xrc_file(key, Some(&domain.pd))?;
            if is_open_elsewhere && oflags & libc::O_EXCL != 0 {
                return Err(Error::silent(libc::EINVAL));
            }
            if domains.len() == domains.capacity() {
                domains.retain(|_, domain| domain.strong_count() > 0);
            }
            domains.insert(key, Arc::downgrade(&domain));
            Ok(domain)
        }
    }
}

pub extern "C" fn open_xrcd(context: &Context, attr: &ibv_xrcd_init_attr) -> *mut ibv_xrcd {
    call::return_pointer("ibv_open_xrcd", || {
        let reason = "comp_mask must be IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS";
        require(
            attr.comp_mask == IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            reason,
        )?;
        let domain = match attr.fd {
            -1 => create_domain(context.process, None),
            fd => open_domain_of_file(context.process, fd, attr.oflags),
        }?;
        let (context, pd) = (context.as_c(), domain.pd.create_alias());
        Ok(Xrcd::create(ibv_xrcd { context }, XrcdState { pd, domain }).as_c())
    })
}

pub extern "C" fn close_xrcd(xrcd: Owned<Xrcd>) -> c_int {
    call::return_errno("ibv_close_xrcd", || {
        require_unused(xrcd.get()?.pd.in_use(), "a QP or an SRQ")?;
        xrcd.free();
        Ok(())
    })
}

pub extern "C" fn open_qp() -> *mut ibv_qp {
    call::return_pointer("ibv_open_qp", || {
        Err(Error::unsupported(
            "sharing an XRC receive QP between handles or processes",
        ))
    })
}
