//! In-memory ports and network paths, for tests and the simulator.

mod path;
mod port;

pub use path::{Conditions, Path};
pub use port::{RING_SIZE, Wire, create_params, create_port, create_port_pair, tso_capabilities};
