//! Arbitrary control requests from an attached application: each gets a reply, and closing the
//! session releases every resource.

#![no_main]

use std::time::Duration;

use rnic_sim::Network;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut network = Network::new(0);
    let owner = network.add_host(rnic_sim::create_config(1, 1), 1);
    let (app, mut rest) = (owner.create_sibling(), bytes);
    // Create objects, so that the fuzzer can learn valid identifiers by tracing comparisons.
    let _qps = [app.create_qp(), app.create_qp()];
    while let Ok((request, remaining)) = postcard::take_from_bytes(rest) {
        if !matches!(request, rnic_protocol::Request::Inspect(_)) {
            let _ = app.call(request);
        }
        network.run_for(Duration::from_micros(20));
        rest = remaining;
    }
    app.close_session();
    network.run_for(Duration::from_secs(60));
    assert_eq!(
        (
            owner.count_connections(),
            owner.get_statistics().applications.len()
        ),
        (0, 1)
    );
});
