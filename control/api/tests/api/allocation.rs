//! The data path does not allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::backtrace::Backtrace;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rnic_api::{Access, Config, Options, Rnic};

/// Records the backtrace of the first allocation or reallocation after `is_armed` is set.
struct RecordingAllocator {
    is_armed: AtomicBool,
    backtrace: OnceLock<Backtrace>,
}

#[global_allocator]
static ALLOCATOR: RecordingAllocator = RecordingAllocator {
    is_armed: AtomicBool::new(false),
    backtrace: OnceLock::new(),
};

// SAFETY: both methods forward their arguments to `System`.
unsafe impl GlobalAlloc for RecordingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // Disarming first lets the capture allocate.
        if self.is_armed.swap(false, SeqCst) {
            self.backtrace.get_or_init(Backtrace::force_capture);
        }
        // SAFETY: `System` has the same requirements on `layout` as this method.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got `pointer` from `System`, with this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// parking_lot allocates or grows its global wait table when a thread first blocks on a lock, which
/// can happen at any time. This sizes the table for more threads than the test has.
fn preallocate_wait_table() {
    const THREAD_COUNT: usize = 16;
    let barrier = std::sync::Barrier::new(THREAD_COUNT);
    std::thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                let (mutex, condvar) = (parking_lot::Mutex::new(()), parking_lot::Condvar::new());
                condvar.wait_for(&mut mutex.lock(), std::time::Duration::from_millis(1));
                barrier.wait();
            });
        }
    });
}

/// Observes every thread, so it requires its own process, which cargo-nextest provides.
#[test]
fn data_path_does_not_allocate() {
    preallocate_wait_table();
    let directory = tempfile::tempdir().unwrap();
    let [server_rnic, client_rnic] = [("server", 1), ("client", 2)].map(|(role, host)| {
        let socket = directory.path().join("link.sock");
        let text = format!("[port]\nkind = 'memif'\ndevice = {socket:?}\nrole = '{role}'\naddress = '192.0.2.{host}/24'");
        Rnic::embed(&Config::parse(&text).unwrap()).unwrap()
    });
    let listener = server_rnic
        .listen("192.0.2.1:7471".parse().unwrap())
        .unwrap();
    let (mut client, mut server) = std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            listener
                .next()
                .unwrap()
                .accept(&Options::default())
                .unwrap()
        });
        (
            client_rnic
                .connect(listener.address(), &Options::default())
                .unwrap(),
            server.join().unwrap(),
        )
    });
    let exposed = server.expose(100_000, Access::REMOTE).unwrap();
    let (mut client_buffers, mut server_buffers) = (
        client_rnic.buffers(1, 100_000).unwrap(),
        server_rnic.buffers(1, 100_000).unwrap(),
    );
    let mut run_round = |len| {
        for operation in 0..4 {
            let mut buffer = client_buffers.pop().unwrap();
            buffer.set_len(if operation == 3 { 8 } else { len });
            server_buffers
                .drain(..)
                .for_each(|buffer| server.receive(buffer).unwrap());
            match operation {
                0 => client.send(buffer),
                1 => client.write(buffer, exposed.remote()),
                2 => client.read(buffer, exposed.remote()),
                _ => client.fetch_add(buffer, exposed.remote(), 1),
            }
            .unwrap();
            while client_buffers.is_empty() || (operation == 0 && server_buffers.is_empty()) {
                client_buffers.extend(client.poll().unwrap().map(|completion| completion.buffer));
                server_buffers.extend(server.poll().unwrap().map(|completion| completion.buffer));
            }
        }
    };
    let mut run_rounds = |count| {
        (0..count).for_each(|_| [1, 64, 3000, 100_000].into_iter().for_each(&mut run_round));
    };
    run_rounds(20);
    // TCP's queues grow to the most segments that have been in flight, which depends on scheduling. So
    // the warm-up can end in any of the first attempts.
    let has_allocated = (0..4).all(|_| {
        ALLOCATOR.is_armed.store(true, SeqCst);
        run_rounds(200);
        !ALLOCATOR.is_armed.swap(false, SeqCst)
    });
    assert!(
        !has_allocated,
        "allocation at:\n{}",
        ALLOCATOR.backtrace.wait()
    );
}
