//! RDMA from Rust, on an RNIC in this process or another.
//!
//! Posting a work request moves its [`Buffer`] into the [`Connection`], and the completion
//! ([`Done`]) returns it, so safe code cannot free or access memory that the RNIC is using.
//! Remotely accessible memory is [`Exposed`], and is accessed only by copies, atomics and volatile
//! views. A [`ConnectionSet`] waits for many connections, and the module `tokio` has futures.
//! [`raw`] has all verbs, without these guarantees.
//!
//! ```
//! use rnic_api::{Config, Options, Rnic};
//!
//! # #[cfg(not(feature = "embedded"))] fn main() {}
//! # #[cfg(feature = "embedded")]
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let rnic = Rnic::embed(&Config::default())?;
//! let listener = rnic.listen("127.0.0.1:7471".parse()?)?;
//! let mut client = std::thread::scope(|scope| {
//!     let client = scope.spawn(|| rnic.connect(listener.address(), &Options::default()));
//!     let mut server = listener.next()?.accept(&Options::default())?;
//!     server.send(rnic.buffer_from(b"hello")?)?;
//!     server.wait()?;
//!     client.join().unwrap()
//! })?;
//! client.receive(rnic.buffer(64)?)?;
//! assert_eq!(&client.wait()?.buffer[..], b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! A posted buffer cannot be accessed:
//!
//! ```compile_fail,E0382
//! # fn f(connection: &mut rnic_api::Connection, mut buffer: rnic_api::Buffer) {
//! connection.receive(buffer);
//! buffer[0] = 1;
//! # }
//! ```
//!
//! | Feature | Default | Effect |
//! |---|---|---|
//! | `embedded` | Yes | `Rnic::embed` and `raw::Node`. Links the dataplane and DPDK. Without it a program can only attach |
//! | `isal` | Yes | Links the system's ISA-L, whose CRC32C is faster on some CPUs |
//! | `tokio` | No | The module `tokio` |

mod buffer;
mod connection;
mod connection_set;
mod deadline;
mod exposed;
mod queue_pair;
pub mod raw;
mod rnic;
mod setup;
#[cfg(feature = "tokio")]
pub mod tokio;
mod work;

pub use buffer::Buffer;
pub use connection::Connection;
pub use connection_set::{ConnectionSet, SetEvent};
pub use exposed::{Exposed, VolatileSlice, VolatileSliceMut};
pub use raw::{Access, Error, ErrorKind, Opcode, Params, PeerParams, Remote, Result};
pub use rnic::Rnic;
pub use rnic_config::Config;
pub use setup::{Incoming, Listener, Options, PendingConnection};
pub use work::{Done, WorkError};
