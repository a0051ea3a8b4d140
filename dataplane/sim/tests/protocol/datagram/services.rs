//! SIDR, with which `RDMA_PS_UDP` resolves an address and port to a QP.

use std::cell::Cell;
use std::rc::Rc;

use rnic_protocol::EndpointId;

use super::*;

fn create_endpoint(app: &App) -> EndpointId {
    let id = app.allocate_endpoint();
    app.call_ok(Request::CreateUdpEndpoint(id));
    id
}

fn start_listening(app: &App) {
    let id = create_endpoint(app);
    app.call_ok(Request::Bind(id, make_address(2), false));
    app.call_ok(Request::Listen(id));
}

fn start_resolving(app: &App, port: u16) -> EndpointId {
    let id = create_endpoint(app);
    app.call_ok(Request::ResolveService(
        id,
        (get_ip(2), port).into(),
        b"request".into(),
    ));
    id
}

fn take_request(app: &App) -> Option<EndpointId> {
    app.take_event(|event| match event {
        AsyncEvent::Request { endpoint, peer, .. } => {
            assert_eq!(peer.private_data, [&b"request"[..], &[0; 173]].concat());
            Some(*endpoint)
        }
        _ => None,
    })
}

#[test]
fn lost_request_and_lost_reply_are_retransmitted_without_a_second_event() {
    let Cluster {
        mut network,
        owners: [client, server],
    } = Cluster::new();
    // The TCP port space is separate.
    server.listen(7471);
    start_listening(&server);
    let lost_count = Rc::new([Cell::new(0), Cell::new(0)]);
    let counts = lost_count.clone();
    network.set_filter(move |node, frame| frame.len() < 256 || counts[node].replace(1) == 1);
    let endpoint = start_resolving(&client, 7471);
    let request = network.run_until(SECOND, || take_request(&server)).unwrap();
    network.run_for(SECOND);
    server.call_ok(Request::AcceptService(
        request,
        QpId(77),
        QKEY,
        b"reply".into(),
    ));
    network.run_for(5 * SECOND);
    let private_data = [&b"reply"[..], &[0; 131]].concat();
    let expected = AsyncEvent::ServiceResolved {
        endpoint,
        qp: QpId(77),
        qkey: QKEY,
        private_data,
    };
    assert_eq!(
        (client.take_event_count(&expected), take_request(&server)),
        (1, None)
    );
    assert_eq!(lost_count.each_ref().map(Cell::get), [1, 1]);
}

#[test]
fn unanswered_request_fails_with_its_cause() {
    let Cluster {
        mut network,
        owners: [client, server],
    } = Cluster::new();
    start_listening(&server);
    let [refused, rejected] = [7472, 7471].map(|port| start_resolving(&client, port));
    let request = network.run_until(SECOND, || take_request(&server)).unwrap();
    server.call_ok(Request::CloseEndpoint(request));
    let ignored = start_resolving(&client, 7471);
    network.run_for(22 * SECOND);
    let peer = rnic_protocol::PeerParams {
        private_data: vec![0; 136],
        ..Default::default()
    };
    for (endpoint, failure) in [
        (refused, Failure::Refused),
        (rejected, Failure::Rejected(peer)),
        (ignored, Failure::TimedOut),
    ] {
        assert_eq!(
            client.take_event_count(&AsyncEvent::Failed(endpoint, failure)),
            1
        );
    }
}
