//! Events that a port's thread reports to the port's owner.

/// Passed to the handler of [`Port::set_event_handler`](crate::Port::set_event_handler).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEvent {
    /// The link went up or down.
    LinkChanged {
        /// The new state.
        is_up: bool,
    },
    /// The port's thread has panicked, and no longer follows the link.
    ThreadPanicked,
}

pub(crate) type EventHandler = Box<dyn Fn(PortEvent) + Send + Sync>;
