//! Connections for the tokio runtime. Requires the feature `tokio`.
//!
//! Each operation is posted when it is called, and returns a future of its completion. The
//! connection owns the buffer meanwhile, so every future can be dropped: the operation continues,
//! and no received message is lost.
//!
//! ```
//! use rnic_api::Options;
//! use rnic_api::tokio::Rnic;
//!
//! # #[cfg(not(feature = "embedded"))] fn main() {}
//! # #[cfg(feature = "embedded")]
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let rnic = Rnic::new(&rnic_api::Rnic::embed(&Default::default())?)?;
//! let (listener, options) = (rnic.listen("127.0.0.1:7471".parse()?)?, Options::default());
//! let (client, mut server) = tokio::try_join!(
//!     rnic.connect(listener.address(), &options),
//!     listener.accept(&options),
//! )?;
//! client.send(rnic.buffer_from(b"hello")?).await?;
//! assert_eq!(&server.receive(rnic.buffer(64)?).await?.buffer[..], b"hello");
//! # Ok(())
//! # }
//! ```

mod connection;
mod driver;
mod operation;
mod reactor;
mod setup;
mod signal;
mod work_table;

pub use connection::{Connection, ReceiveHalf, SendHalf};
pub use operation::Operation;
pub use setup::{Incoming, Listener, PendingConnection, Rnic};
