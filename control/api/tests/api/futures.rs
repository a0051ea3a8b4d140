//! The async API.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Waker};
use std::time::Duration;

use rnic_api::tokio::{Connection, Rnic};
use rnic_api::{Access, Config, ErrorKind, Opcode, Options};
use tokio::runtime::{Builder, Runtime};

use crate::support::{ANY_LOOPBACK_PORT, Dataplane, LONG_TIMEOUT, wait_until};

/// It has no IO driver and no timers, which the API must not need.
fn create_runtime() -> Runtime {
    Builder::new_current_thread().build().unwrap()
}

/// Runs `check` on both kinds of runtime, with an embedded RNIC and with two attached ones.
fn run_on_all_runtimes(check: impl AsyncFn(Rnic, Rnic)) {
    let (embedded, dataplane) = (
        rnic_api::Rnic::embed(&Config::default()),
        Dataplane::new(""),
    );
    let embedded = embedded.unwrap();
    for rnics in [[&embedded; 2], [&dataplane.attach(), &dataplane.attach()]] {
        let multi_thread = Builder::new_multi_thread().worker_threads(3).build();
        for runtime in [create_runtime(), multi_thread.unwrap()] {
            let _guard = runtime.enter();
            let [client_rnic, server_rnic] = rnics.map(|rnic| Rnic::new(rnic).unwrap());
            runtime.block_on(check(client_rnic, server_rnic));
        }
    }
}

async fn connect(client: &Rnic, server: &Rnic, depth: u32) -> (Connection, Connection) {
    let listener = server.listen(ANY_LOOPBACK_PORT).unwrap();
    let options = &Options {
        depth,
        ..Options::default()
    };
    let address = listener.address();
    tokio::try_join!(client.connect(address, options), listener.accept(options)).unwrap()
}

#[track_caller]
fn assert_pending(future: impl Future) {
    let context = &mut Context::from_waker(Waker::noop());
    assert!(pin!(future).poll(context).is_pending());
}

#[test]
fn every_operation_completes_as_future() {
    run_on_all_runtimes(async |client_rnic, server_rnic| {
        let (client, mut server) = connect(&client_rnic, &server_rnic, 4).await;
        let data: Vec<u8> = (0..300_000_u32).map(|index| (index % 251) as u8).collect();
        let exposed = server.expose(data.len() + 8, Access::REMOTE).unwrap();
        let (word, rest) = (exposed.remote(), exposed.remote().plus(8));

        let (sent, received) = tokio::try_join!(
            client.send(client_rnic.buffer_from(&data).unwrap().with_tag(5)),
            server.receive(server_rnic.buffer(400_000).unwrap()),
        )
        .unwrap();
        assert!(received.opcode == Opcode::Receive && received.buffer[..] == data);
        assert_eq!(sent.buffer.tag(), 5);

        server.post_receive(received.buffer);
        let mut buffer = client
            .write_with(sent.buffer, rest, 7)
            .await
            .unwrap()
            .buffer;
        assert_eq!(server.next_message().await.unwrap().immediate, Some(7));
        buffer.fill(0);
        let mut buffer = client.read(buffer, rest).await.unwrap().buffer;
        assert!(buffer[..] == data);

        buffer.set_len(8);
        buffer.copy_from_slice(&2_u64.to_ne_bytes());
        let buffer = client.write(buffer, word).await.unwrap().buffer;
        let buffer = client.fetch_add(buffer, word, 3).await.unwrap().buffer;
        let buffer = client
            .compare_swap(buffer, word, 5, 9)
            .await
            .unwrap()
            .buffer;
        assert_eq!(buffer[..], 5_u64.to_ne_bytes());
        assert_eq!(exposed.as_atomics()[0].load(SeqCst), 9);

        let receive = server.receive(server_rnic.buffer(1).unwrap());
        drop(client);
        let failed = receive.await.unwrap_err();
        assert!(failed.error.kind == ErrorKind::Closed && failed.buffer.is_some());
    });
}

/// The queues are much shallower than the number of requests, and the CQ has to grow.
#[test]
fn halves_in_separate_tasks_keep_order_beyond_queue_depth() {
    const MESSAGE_COUNT: usize = 200;
    run_on_all_runtimes(async |client_rnic, server_rnic| {
        let mut tasks = tokio::task::JoinSet::new();
        for depth in [1, 3, 150] {
            let (client, mut server) = connect(&client_rnic, &server_rnic, depth).await;
            let (send_half, mut receive_half) = client.split();
            let mut buffers = client_rnic.buffers(2 * MESSAGE_COUNT, 8).unwrap();
            (buffers.drain(MESSAGE_COUNT..)).for_each(|it| receive_half.post_receive(it));
            let mut echo_buffer = server_rnic.buffer(8).unwrap();
            tasks.spawn(async move {
                let mut sends = Vec::new();
                for (index, mut buffer) in buffers.into_iter().enumerate() {
                    buffer.copy_from_slice(&index.to_ne_bytes());
                    sends.push(send_half.send(buffer));
                }
                for (index, send) in sends.into_iter().enumerate().rev() {
                    assert_eq!(send.await.unwrap().buffer[..], index.to_ne_bytes());
                }
            });
            tasks.spawn(async move {
                for index in 0..MESSAGE_COUNT {
                    let echo = receive_half.next_message().await.unwrap();
                    assert_eq!(echo.buffer[..], index.to_ne_bytes());
                }
            });
            tasks.spawn(async move {
                for _ in 0..MESSAGE_COUNT {
                    let message = server.receive(echo_buffer).await.unwrap().buffer;
                    echo_buffer = server.send(message).await.unwrap().buffer;
                }
            });
        }
        tasks.join_all().await;
    });
}

#[test]
fn dropped_futures_lose_no_message() {
    run_on_all_runtimes(async |client_rnic, server_rnic| {
        let (client, mut server) = connect(&client_rnic, &server_rnic, 1).await;
        assert_pending(server.receive(server_rnic.buffer(8).unwrap().with_tag(1)));
        assert_pending(server.next_message());
        // Each buffer has its own MR, which dropping the buffer would deregister.
        for message in [&b"first"[..], b"second", b"third"] {
            drop(client.send(client_rnic.buffer_from(message).unwrap()));
        }
        // Two of those still wait for a slot.
        client.disconnect().unwrap();
        let done = server
            .receive(server_rnic.buffer(8).unwrap())
            .await
            .unwrap();
        assert_eq!((done.buffer.tag(), &done.buffer[..]), (1, &b"first"[..]));
        assert_eq!(server.next_message().await.unwrap().buffer[..], *b"second");
        assert_eq!(
            server.receive(done.buffer).await.unwrap().buffer[..],
            *b"third"
        );
        let failed = server.next_message().await.unwrap_err();
        assert!(failed.to_string().contains("no receive is posted"));
        let failed = server.receive(server_rnic.buffer(8).unwrap()).await;
        assert_eq!(failed.unwrap_err().error.kind, ErrorKind::Closed);
    });
}

#[test]
fn errors_reach_their_futures() {
    let other_rnic = rnic_api::Rnic::embed(&Config::default()).unwrap();
    let error = Rnic::new(&other_rnic).err().unwrap();
    assert!(error.to_string().contains("runtime"), "{error}");
    run_on_all_runtimes(async |client_rnic, server_rnic| {
        let (client, server) = connect(&client_rnic, &server_rnic, 1).await;
        let exposed = server.expose(8, Access::REMOTE_READ).unwrap();
        // The last two wait for the slot of the first.
        let [valid, foreign, too_long] = [(&*client_rnic, 8), (&other_rnic, 8), (&client_rnic, 9)]
            .map(|(rnic, len)| client.read(rnic.buffer(len).unwrap(), exposed.remote()));
        for (operation, expected) in [(too_long, "(0/1/01)"), (foreign, "another `Rnic`")] {
            let failed = operation.await.unwrap_err();
            assert!(failed.to_string().contains(expected), "{failed}");
            assert!(failed.buffer.is_some());
        }
        valid.await.unwrap();

        let (listener, options) = (server_rnic.listen(ANY_LOOPBACK_PORT), Options::default());
        let listener = listener.unwrap();
        let reject = async { listener.next().await.unwrap().reject(b"full").unwrap() };
        let (result, ()) = tokio::join!(client_rnic.connect(listener.address(), &options), reject);
        let message = result.err().unwrap().to_string();
        assert_eq!(message, "the peer rejected the connection: full");
    });
}

#[test]
fn sleeping_runtime_wakes_for_message_and_for_stopped_rnic() {
    let dataplane = Dataplane::new("");
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .build()
        .unwrap();
    let _guard = runtime.enter();
    let rnic = Rnic::new(&dataplane.attach()).unwrap();
    let (listener, client_rnic) = (rnic.listen(ANY_LOOPBACK_PORT).unwrap(), dataplane.attach());
    let address = listener.address();
    let (sender, results) = std::sync::mpsc::channel();
    runtime.spawn(async move {
        let mut server = listener.accept(&Options::default()).await.unwrap();
        for buffer in rnic.buffers(3, 8).unwrap() {
            sender.send(server.receive(buffer).await).unwrap();
        }
        sender
            .send(Err(listener.next().await.err().unwrap().into()))
            .unwrap();
    });
    let mut client = client_rnic.connect(address, &Options::default()).unwrap();
    // An odd count means that the worker is parked. A spinning driver never lets it stay so.
    let wait_until_parked = || {
        wait_until(|| {
            let count = runtime.metrics().worker_park_unpark_count(0);
            std::thread::sleep(Duration::from_millis(5));
            count % 2 == 1 && runtime.metrics().worker_park_unpark_count(0) == count
        });
    };
    wait_until_parked();
    (client.send(client_rnic.buffer_from(b"wake").unwrap())).unwrap();
    let next_result = || results.recv_timeout(LONG_TIMEOUT).unwrap();
    assert_eq!(next_result().unwrap().buffer[..], *b"wake");
    wait_until_parked();
    drop(dataplane);
    // One receive was outstanding, and one is posted after the stop.
    assert!((0..2).all(|_| next_result().unwrap_err().buffer.is_some()));
    assert_eq!(next_result().unwrap_err().error.kind, ErrorKind::NoDevice);
}

#[test]
fn future_fails_once_driver_runtime_has_shut_down() {
    let (runtime, dataplane) = (create_runtime(), Dataplane::new(""));
    let (rnic, (_client, mut server)) = runtime.block_on(async {
        let rnic = Rnic::new(&dataplane.attach()).unwrap();
        (rnic.clone(), connect(&rnic, &rnic, 1).await)
    });
    let receive = server.receive(rnic.buffer(1).unwrap());
    let shut_down = async { runtime.shutdown_background() };
    let (result, ()) =
        create_runtime().block_on(async { tokio::join!(biased; receive, shut_down) });
    assert!(result.unwrap_err().to_string().contains("has shut down"));
}
