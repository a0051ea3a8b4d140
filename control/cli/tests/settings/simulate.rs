//! Simulated RNICs that are configured from TOML.

use std::cell::RefCell;
use std::rc::Rc;

use rnic_config::Config;

use crate::support::*;

/// The configuration of 192.0.2.`host`. `settings` continues its `[port]` section.
pub fn parse_config(host: u8, settings: &str) -> Config {
    let port = format!("[port]\nkind = 'vdev'\ndevice = 'sim'\naddress = '192.0.2.{host}/24'");
    Config::parse(&format!("{port}\n{settings}")).unwrap()
}

/// An RNIC with `settings`, which is node 0, and a scripted peer, which is node 1.
pub fn create_fixture(settings: &str) -> Fixture {
    Fixture::with_config(|config| *config = parse_config(1, settings))
}

/// Each frame that goes to `node` from now on. It replaces any earlier filter.
pub fn record_frames(fixture: &Fixture, node: usize) -> Rc<RefCell<Vec<Vec<u8>>>> {
    let frames = Rc::new(RefCell::new(Vec::new()));
    let recorded = frames.clone();
    fixture.network.borrow_mut().set_filter(move |to, frame| {
        if to == node {
            recorded.borrow_mut().push(frame.to_vec());
        }
        true
    });
    frames
}

/// The MPA Request that an RNIC with `settings` sends for `params`.
pub fn get_mpa_request(settings: &str, params: Params) -> Vec<u8> {
    let fixture = create_fixture(settings);
    let socket = fixture.peer.listen(7471);
    fixture
        .app
        .create_qp()
        .start_connect(make_address(2), params);
    fixture.run_until_idle();
    socket.read()
}

/// Asserts that `has_expired` first holds after `seconds`, to within 10%.
#[track_caller]
pub fn assert_expires_after(
    fixture: &Fixture,
    seconds: u32,
    mut has_expired: impl FnMut() -> bool,
) {
    fixture.run_for(SECOND * seconds * 9 / 10);
    assert!(!has_expired(), "the timeout of {seconds}s expired early");
    fixture.run_for(SECOND * seconds * 2 / 10);
    assert!(has_expired(), "the timeout of {seconds}s did not expire");
}

/// Removes the event of a failed connection attempt, if there is one.
pub fn has_connect_failed(fixture: &Fixture) -> bool {
    let filter = |event: &AsyncEvent| matches!(event, AsyncEvent::Failed { .. }).then_some(());
    fixture.app.take_event(filter).is_some()
}
