//! Timeouts, descriptors, connection sets, tags, and work before a connection is established.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rnic_api::{Access, Config, ConnectionSet, ErrorKind, Options, Remote, Rnic, SetEvent};
use rustix::event::{PollFd, PollFlags, poll};

use crate::support::*;

const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

fn is_readable(descriptor: BorrowedFd<'_>, timeout: Duration) -> bool {
    let poll_fds = &mut [PollFd::new(&descriptor, PollFlags::IN)];
    poll(poll_fds, Some(&timeout.try_into().unwrap())).unwrap() == 1
}

fn run_embedded_and_attached(check: impl Fn(&Rnic, &Rnic)) {
    let embedded = Rnic::embed(&Config::default()).unwrap();
    check(&embedded, &embedded);
    let dataplane = Dataplane::new("");
    check(&dataplane.attach(), &dataplane.attach());
}

#[test]
fn timeouts_expire_and_leave_work_posted() {
    run_embedded_and_attached(|client_rnic, server_rnic| {
        let (mut client, mut server) = connect(client_rnic, server_rnic);
        (server.receive(server_rnic.buffer(8).unwrap())).unwrap();
        let start = Instant::now();
        assert!(server.wait_timeout(Duration::ZERO).unwrap().is_none());
        assert!(server.wait_timeout(SHORT_TIMEOUT).unwrap().is_none());
        assert!(start.elapsed() >= SHORT_TIMEOUT);
        (client.send(client_rnic.buffer_from(b"late").unwrap())).unwrap();
        let done = server.wait_timeout(Duration::MAX).unwrap().unwrap();
        assert_eq!(done.buffer[..], *b"late");

        let listener = server_rnic.listen(ANY_LOOPBACK_PORT).unwrap();
        assert!(listener.next_timeout(SHORT_TIMEOUT).unwrap().is_none());
        let pending = client_rnic.prepare_connection(listener.address(), &Options::default());
        let error = (pending.unwrap().establish_timeout(SHORT_TIMEOUT).err()).unwrap();
        assert_eq!(error.errno(), rustix::io::Errno::TIMEDOUT.raw_os_error());
        assert_eq!(error.to_string(), "connection setup timed out after 20ms");
    });
}

#[test]
fn pending_connection_takes_receives_and_exposes_memory() {
    // A Send that finds no receive terminates its connection at once.
    let dataplane = Dataplane::new("rdma.receive_wait = '0s'");
    let (client_rnic, server_rnic) = (dataplane.attach(), dataplane.attach());
    let listener = server_rnic.listen(ANY_LOOPBACK_PORT).unwrap();
    std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            let options = Options::default();
            let mut client = client_rnic.connect(listener.address(), &options).unwrap();
            let target = Remote::from_bytes(client.peer().private_data[..].try_into().unwrap());
            let [first, second] = [b"word", b"sent"].map(|it| client_rnic.buffer_from(it).unwrap());
            client.write(first.with_tag(1), target).unwrap();
            client.send(second.with_tag(2)).unwrap();
            let tags = [(); 2].map(|()| client.wait().unwrap().buffer.tag());
            assert_eq!(tags, [1, 2]);
        });
        assert!(is_readable(listener.descriptor().unwrap(), LONG_TIMEOUT));
        let incoming = listener.next_timeout(Duration::ZERO).unwrap().unwrap();
        let mut pending = incoming.prepare_connection(&Options::default()).unwrap();
        let exposed = pending.expose(4, Access::REMOTE_WRITE).unwrap();
        pending.set_private_data(&exposed.remote().to_bytes());
        for (tag, buffer) in (7..).zip(server_rnic.buffers(2, 8).unwrap()) {
            pending.receive(buffer.with_tag(tag)).unwrap();
        }
        let mut server = pending.establish().unwrap();
        client.join().unwrap();
        let received = server.wait().unwrap().buffer;
        assert_eq!((received.tag(), &received[..]), (7, &b"sent"[..]));
        assert_eq!(exposed.view::<[u8; 4]>(0, 1).load(0), *b"word");
        assert_eq!(server.wait().unwrap_err().buffer.unwrap().tag(), 8);
    });
}

#[test]
fn descriptor_is_readable_until_poll_finds_nothing() {
    run_embedded_and_attached(|client_rnic, server_rnic| {
        let (mut client, mut server) = connect(client_rnic, server_rnic);
        for buffer in server_rnic.buffers(51, 1).unwrap() {
            server.receive(buffer).unwrap();
        }
        assert!(!is_readable(server.descriptor().unwrap(), Duration::ZERO));
        for byte in 0..50 {
            (client.send(client_rnic.buffer_from(&[byte]).unwrap())).unwrap();
            // The event of the previous completion may still arrive.
            let done = loop {
                assert!(is_readable(server.descriptor().unwrap(), LONG_TIMEOUT));
                if byte % 2 == 0 {
                    break server.wait().unwrap();
                } else if let Some(done) = server.poll().unwrap() {
                    break done;
                }
            };
            assert_eq!(done.buffer[..], [byte]);
            wait_until(|| {
                assert!(server.poll().unwrap().is_none());
                !is_readable(server.descriptor().unwrap(), Duration::ZERO)
            });
        }
        // The client's completions precede its first call of `descriptor`.
        assert!(is_readable(client.descriptor().unwrap(), LONG_TIMEOUT));
        client.disconnect().unwrap();
        assert!(is_readable(server.descriptor().unwrap(), LONG_TIMEOUT));
        assert_eq!(server.wait().unwrap_err().error.kind, ErrorKind::Closed);
    });
}

#[test]
fn set_reports_requests_and_completions_of_all_members() {
    const CLIENT_COUNT: u8 = 20;
    run_embedded_and_attached(|client_rnic, server_rnic| {
        let mut set = ConnectionSet::new(server_rnic).unwrap();
        let listener = server_rnic.listen(ANY_LOOPBACK_PORT).unwrap();
        let address = listener.address();
        set.add_listener(listener).unwrap();
        assert!(set.wait_timeout(SHORT_TIMEOUT).unwrap().is_none());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for index in 0..CLIENT_COUNT {
                    let mut client = client_rnic.connect(address, &Options::default()).unwrap();
                    client.receive(client_rnic.buffer(1).unwrap()).unwrap();
                    (client.send(client_rnic.buffer_from(&[index]).unwrap())).unwrap();
                    for _ in 0..2 {
                        assert_eq!(client.wait().unwrap().buffer[..], [index]);
                    }
                }
            });
            let (mut echoed, mut closed_count) = (BTreeSet::new(), 0);
            while closed_count < CLIENT_COUNT {
                match set.wait_timeout(LONG_TIMEOUT).unwrap().unwrap() {
                    SetEvent::Request(incoming) => {
                        let mut pending = incoming.prepare_connection(&Options::default()).unwrap();
                        for buffer in server_rnic.buffers(2, 1).unwrap() {
                            pending.receive(buffer).unwrap();
                        }
                        set.insert_pending(pending, 9).unwrap();
                    }
                    SetEvent::Established(tag, key) => assert!(tag == 9 && key.is_ok()),
                    SetEvent::Completion(key, Ok(done)) if done.buffer.tag() == 0 => {
                        assert!(echoed.insert(done.buffer[0]));
                        let connection = set.get_mut(key).unwrap();
                        connection.send(done.buffer.with_tag(1)).unwrap();
                    }
                    SetEvent::Completion(_, Ok(_)) => {}
                    SetEvent::Completion(key, Err(failed)) => {
                        assert_eq!(failed.error.kind, ErrorKind::Closed);
                        closed_count += 1;
                        set.remove(key).unwrap();
                    }
                    _ => unreachable!(),
                }
            }
            assert_eq!(echoed, (0..CLIENT_COUNT).collect());
        });
        assert!(set.is_empty() && set.poll().unwrap().is_none());

        // One thread connects to the set's own listener, and rejects the request.
        let pending = server_rnic.prepare_connection(address, &Options::default());
        set.insert_pending(pending.unwrap(), 3).unwrap();
        assert!(matches!(set.wait().unwrap(), SetEvent::Request(_)));
        assert!(matches!(
            set.wait().unwrap(),
            SetEvent::Established(3, Err(_))
        ));
    });
}

#[test]
fn connection_moves_into_and_out_of_set_with_its_work() {
    let dataplane = Dataplane::new("");
    let rnic = dataplane.attach();
    let (mut client, mut server) = connect(&rnic, &rnic);
    let mut set = ConnectionSet::new(&rnic).unwrap();
    for buffer in rnic.buffers(3, 1).unwrap() {
        server.receive(buffer).unwrap();
    }
    let key = set.insert(server).unwrap();
    let failed = set.get_mut(key).unwrap().wait().unwrap_err();
    assert!(failed.to_string().contains("in a `ConnectionSet`"));
    assert!(set.poll().unwrap().is_none());
    assert!(!is_readable(set.descriptor().unwrap(), Duration::ZERO));
    client.send(rnic.buffer_from(b"a").unwrap()).unwrap();
    assert!(is_readable(set.descriptor().unwrap(), LONG_TIMEOUT));

    let mut server = set.remove(key).unwrap();
    assert!(is_readable(server.descriptor().unwrap(), LONG_TIMEOUT));
    assert_eq!(server.wait().unwrap().buffer[..], *b"a");

    let key = set.insert(server).unwrap();
    drop(dataplane);
    let SetEvent::Completion(actual_key, Err(failed)) = set.wait().unwrap() else {
        panic!("expected a flushed receive");
    };
    assert!(actual_key == key && failed.buffer.is_some());
    drop(set.remove(key));
    assert_eq!(set.wait().err().unwrap().kind, ErrorKind::NoDevice);
}

#[test]
fn exposed_memory_is_usable_in_place() {
    const ADD_COUNT: u64 = 500;
    run_embedded_and_attached(|client_rnic, server_rnic| {
        let (mut client, server) = connect(client_rnic, server_rnic);
        let mut exposed = server.expose(8 + 3 * 4, Access::REMOTE).unwrap();
        let [counter, _] = exposed.as_atomics() else {
            panic!("20 bytes hold two whole words");
        };
        let (mut buffer, mut local_count) = (client_rnic.buffer(8).unwrap(), 0);
        for _ in 0..ADD_COUNT {
            client.fetch_add(buffer, exposed.remote(), 1).unwrap();
            buffer = loop {
                counter.fetch_add(1, SeqCst);
                local_count += 1;
                if let Some(done) = client.poll().unwrap() {
                    break done.buffer;
                }
            };
        }
        assert_eq!(counter.load(SeqCst), ADD_COUNT + local_count);

        let mut values = exposed.view_mut::<u32>(8, 3);
        values.store(2, 0xAABB_CCDD);
        buffer.set_len(4);
        client.read(buffer, values.remote(2)).unwrap();
        let buffer = client.wait().unwrap().buffer;
        assert_eq!(buffer[..], 0xAABB_CCDD_u32.to_ne_bytes());
        client.write(buffer, values.remote(0)).unwrap();
        wait_until(|| values.load(0) == 0xAABB_CCDD);
        assert_eq!(values.load(1), 0);
    });
}

#[test]
fn view_rejects_bad_offsets_and_indices() {
    let rnic = Rnic::embed(&Config::default()).unwrap();
    let exposed = rnic.expose(16, Access::REMOTE).unwrap();
    let get_panic_message = |(offset, count, index)| {
        let load = || exposed.view::<u32>(offset, count).load(index);
        let payload = std::panic::catch_unwind(std::panic::AssertUnwindSafe(load)).unwrap_err();
        *payload.downcast::<String>().unwrap()
    };
    for (arguments, expected) in [
        ((4, 4, 0), "exceed the MR's 16 bytes"),
        ((0, usize::MAX / 2, 0), "exceed the MR's 16 bytes"),
        ((2, 1, 0), "alignment, 4"),
        ((0, 2, 2), "index 2 is outside"),
    ] {
        assert!(
            get_panic_message(arguments).contains(expected),
            "{expected}"
        );
    }
}
