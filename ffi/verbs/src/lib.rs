//! libibverbs and librdmacm on rnic. `rnic exec` preloads this library, so its symbols take precedence
//! over rdma-core's. It translates each call to [`rnic_api::raw`] and contains no protocol code.
//!
//! Each handle that a program holds is an [`object::Object`]: rdma-core's C structure followed by our
//! state. Entry points declare pointer arguments as references, which is sound for a program that
//! follows the man pages. They run inside [`call`], which converts errors and panics to C's
//! conventions.

mod abi;
mod address;
mod address_handle;
mod async_event;
mod buffer;
mod call;
mod call_site;
mod check;
mod cm;
mod cq;
mod cq_ex;
mod device;
#[cfg(target_arch = "x86_64")]
mod device_files;
#[cfg(target_arch = "x86_64")]
mod dlopen;
mod event_loop;
mod event_queue;
mod fallback;
mod gid;
mod interfaces;
mod log;
mod mappings;
mod memory;
mod object;
mod open_device;
mod parent_domain;
mod poll;
mod process;
mod qp;
mod query;
#[cfg(target_arch = "x86_64")]
mod redirect;
mod shared_ports;
mod srq;
mod sys;
mod tools;
mod traced;
mod unsupported;
mod work_request;
mod xrcd;
