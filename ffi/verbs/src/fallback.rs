//! Makes a call that a future rdma-core adds fail with `EOPNOTSUPP`.
//!
//! We do not export such a call, so it binds to rdma-core's definition, which expects rdma-core's
//! private state behind each object.

pub mod ibverbs;
#[cfg(target_arch = "x86_64")]
pub mod rdmacm;
