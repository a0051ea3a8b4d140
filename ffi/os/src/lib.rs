//! Background threads and logging that do not disturb the host program, which may handle signals,
//! fork, or leave its standard error unread.

pub mod child;
pub mod log;
pub mod sanitizer;
mod scheduling;
mod thread;

pub use scheduling::request_short_time_slice;
pub use thread::spawn_without_signals;
