//! The applications that are notified when the port changes state or the RNIC stops.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rnic_protocol::{AsyncEvent, EventSink};
use rnic_queues::AppId;

struct Application {
    event_sink: Arc<dyn EventSink>,
    /// The port state that it last saw. `None` until it sends `Request::WatchPort`.
    is_port_active: Option<bool>,
}

/// Separate from the control plane, whose state is unusable after a panic.
#[derive(Default)]
pub(crate) struct Applications(Mutex<HashMap<AppId, Application>>);

impl Applications {
    pub fn insert(&self, app: AppId, event_sink: Arc<dyn EventSink>) {
        let application = Application {
            event_sink,
            is_port_active: None,
        };
        self.0.lock().insert(app, application);
    }

    pub fn remove(&self, app: AppId) {
        self.0.lock().remove(&app);
    }

    /// Subscribes `app` to `AsyncEvent::PortState`, and returns whether its port is active.
    /// `get_initial_state` runs under the lock, so that no link change is missed.
    pub fn watch_port(&self, app: AppId, get_initial_state: impl FnOnce() -> bool) -> bool {
        (self.0.lock().get_mut(&app))
            .is_some_and(|entry| *entry.is_port_active.get_or_insert_with(get_initial_state))
    }

    pub fn report_link_change(&self, is_up: bool) {
        for application in self.0.lock().values_mut() {
            if application.is_port_active == Some(!is_up) {
                application.is_port_active = Some(is_up);
                application.event_sink.notify(AsyncEvent::PortState(is_up));
            }
        }
    }

    /// Removes all applications, and returns their event sinks.
    pub fn take_all(&self) -> Vec<Arc<dyn EventSink>> {
        let applications = std::mem::take(&mut *self.0.lock());
        applications
            .into_values()
            .map(|entry| entry.event_sink)
            .collect()
    }
}
