//! Every operation of the safe API.

use rnic_api::{Access, Config, ErrorKind, Opcode, Options, Rnic};

use crate::support::*;

fn check_every_operation(client_rnic: &Rnic, server_rnic: &Rnic) {
    let (mut client, mut server) = connect(client_rnic, server_rnic);
    let data: Vec<u8> = (0..300_000_u32).map(|index| (index % 251) as u8).collect();
    let exposed = server.expose(data.len() + 8, Access::REMOTE).unwrap();
    let (word, rest) = (exposed.remote(), exposed.remote().plus(8));

    server
        .receive(server_rnic.buffer(400_000).unwrap())
        .unwrap();
    client
        .send(client_rnic.buffer_from(&data).unwrap())
        .unwrap();
    let (sent, received) = (client.wait().unwrap(), server.wait().unwrap());
    assert!(received.opcode == Opcode::Receive && received.buffer[..] == data);

    server.receive(received.buffer).unwrap();
    client.write_with(sent.buffer, rest, 7).unwrap();
    assert_eq!(server.wait().unwrap().immediate, Some(7));
    let mut buffer = client.wait().unwrap().buffer;
    buffer.fill(0);
    client.read(buffer, rest).unwrap();
    assert!(client.wait().unwrap().buffer[..] == data);

    client
        .fetch_add(client_rnic.buffer(8).unwrap(), word, 5)
        .unwrap();
    let old = client.wait().unwrap().buffer;
    client.compare_swap(old, word, 5, 9).unwrap();
    assert_eq!(client.wait().unwrap().buffer[..], 5_u64.to_ne_bytes());
    let mut now = [0; 8];
    exposed.read(0, &mut now);
    assert_eq!(now, 9_u64.to_ne_bytes());

    server.receive(server_rnic.buffer(1).unwrap()).unwrap();
    drop(client);
    let failed = server.wait().unwrap_err();
    assert_eq!(
        (failed.error.kind, failed.buffer.is_some()),
        (ErrorKind::Closed, true)
    );
}

#[test]
fn every_operation_works_embedded_and_attached() {
    let embedded = Rnic::embed(&Config::default()).unwrap();
    check_every_operation(&embedded, &embedded);
    let dataplane = Dataplane::new("");
    check_every_operation(&dataplane.attach(), &dataplane.attach());
}

#[test]
fn errors_name_their_cause_and_return_the_buffer() {
    let [rnic, other] = [(); 2].map(|()| Rnic::embed(&Config::default()).unwrap());
    let (mut client, server) = connect(&rnic, &rnic);
    let failed = client
        .send(other.buffer_from(b"kept").unwrap())
        .unwrap_err();
    assert!(
        failed.to_string().contains("another `Rnic`") && failed.buffer.unwrap()[..] == *b"kept"
    );
    assert!(
        client
            .wait()
            .unwrap_err()
            .to_string()
            .contains("no work is posted")
    );

    let exposed = server.expose(8, Access::REMOTE_READ).unwrap();
    client
        .read(rnic.buffer(9).unwrap(), exposed.remote())
        .unwrap();
    let failed = client.wait().unwrap_err();
    assert!(
        failed.to_string().contains("(0/1/01)") && failed.buffer.is_some(),
        "{failed}"
    );

    let listener = rnic.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    assert_eq!(
        rnic.listen(listener.address()).err().unwrap().kind,
        ErrorKind::AddressInUse
    );
    std::thread::scope(|scope| {
        scope.spawn(|| listener.next().unwrap().reject(b"no\nroom").unwrap());
        let error = rnic
            .connect(listener.address(), &Options::default())
            .err()
            .unwrap();
        assert_eq!(
            error.to_string(),
            r"the peer rejected the connection: no\nroom"
        );
    });
}

#[test] // EXT-9
fn atomics_on_two_shards_are_serialized() {
    let mut config = Config::parse("dataplane.idle = 'sleep'").unwrap();
    config.dataplane.cores = core_affinity::get_core_ids()
        .unwrap()
        .iter()
        .take(2)
        .map(|core| core.id)
        .collect();
    let rnic = Rnic::embed(&config).unwrap();
    let counter = rnic.expose(8, Access::REMOTE_ATOMIC).unwrap();
    let mut pairs: Vec<_> = (0..8).map(|_| connect(&rnic, &rnic)).collect();
    for (client, _) in &mut pairs {
        rnic.buffers(100, 8)
            .unwrap()
            .into_iter()
            .for_each(|it| client.fetch_add(it, counter.remote(), 1).unwrap());
    }
    let mut seen = std::collections::BTreeSet::new();
    for round in (0..1000).rev() {
        for (client, _) in &mut pairs {
            let old = client.wait().unwrap().buffer;
            assert!(seen.insert(old.to_vec()), "two atomics saw the same value");
            if round >= 100 {
                client.fetch_add(old, counter.remote(), 1).unwrap();
            }
        }
    }
    let shards = rnic.raw().statistics().unwrap().shards;
    assert!(shards.iter().all(|shard| shard.engine.received.atomics > 0));
}
