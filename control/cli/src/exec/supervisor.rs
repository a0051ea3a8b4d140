//! The flags for which `rnic exec` stays as the program's parent, and reports after its exit.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rnic_api::raw::{Activity, ActivityReport, Rnic};
use rnic_attach::{SupervisedProgram, SupervisorSocket};
use rnic_os::spawn_without_signals;

use super::recorder::Recorder;
use super::summary;

const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long to wait for the RNIC to process the last messages of the programs that have exited.
const SESSION_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Debugging, for the program and its children")]
pub struct SupervisorArgs {
    /// Exit with status 1 if no payload went through the RNIC
    #[arg(long)]
    require_rdma: bool,
    /// Write the RNIC's frames to a pcap file, from the first packet on
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// At exit, print the traffic, the failures and the objects that were never destroyed
    #[arg(long)]
    stat: bool,
    /// Report misuse of buffers, queues and events, and exit with status 1 if there is any
    #[arg(long)]
    check: bool,
}

impl SupervisorArgs {
    pub fn is_enabled(&self) -> bool {
        self.require_rdma || self.capture.is_some() || self.stat || self.check
    }
}

#[derive(Default)]
struct Programs {
    /// The counters of each open session, by its index in `pids`.
    running: BTreeMap<usize, Activity>,
    /// The sum of the closed sessions.
    finished: ActivityReport,
    /// The process ID of every session.
    pids: Vec<u32>,
}

struct Supervisor {
    programs: Mutex<Programs>,
    recorder: Option<Recorder>,
}

impl Supervisor {
    fn lock_programs(&self) -> MutexGuard<'_, Programs> {
        self.programs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn accept_programs(self: Arc<Self>, socket: &SupervisorSocket) {
        loop {
            let supervisor = self.clone();
            let serve = |stream| {
                spawn_without_signals("rnic-program", move || {
                    if let Err(error) = supervisor.serve_program(stream) {
                        tracing::warn!("cannot count the traffic of a process: {error}");
                    }
                })
            };
            // This process may be out of descriptors until a program exits.
            if socket.accept().and_then(serve).is_err() {
                thread::sleep(POLL_INTERVAL);
            }
        }
    }

    fn serve_program(&self, stream: UnixStream) -> io::Result<()> {
        let program = SupervisedProgram::new(stream)?;
        let mut programs = self.lock_programs();
        let number = programs.pids.len();
        programs.pids.push(program.pid);
        (programs.running).insert(number, program.activity.clone());
        drop(programs);

        let recorder = self.recorder.as_ref().filter(|_| program.is_embedded);
        let mut capture = recorder.and_then(|recorder| {
            let start_capture = || {
                let socket = rnic_attach::find_socket_to_inspect(Some(program.pid))?;
                anyhow::Ok(Rnic::attach_to_inspect(&socket)?.capture()?)
            };
            let capture = start_capture().map_err(|error| recorder.record_error(error));
            Some((recorder, capture.ok()?))
        });
        let timeout = capture.as_ref().map(|_| POLL_INTERVAL);
        let mut flush = || {
            if let Some((recorder, capture)) = &mut capture {
                recorder.flush(capture);
            }
        };
        if program.resume(timeout.is_some()).is_ok() {
            while program.serve_flush(timeout, &mut flush).is_ok() {
                flush();
            }
        }
        let mut programs = self.lock_programs();
        programs.running.remove(&number);
        programs.finished.add(&program.activity);
        Ok(())
    }

    /// Captures from the RNIC at `socket`, until the returned sender is dropped.
    fn start_capture(self: Arc<Self>, socket: &Path) -> Result<(mpsc::Sender<()>, JoinHandle<()>)> {
        let mut capture = Rnic::attach_to_inspect(socket)?.capture()?;
        let (stop, stopped) = mpsc::channel();
        let thread = spawn_without_signals("rnic-capture", move || {
            let mut is_running = true;
            while is_running && let Some(recorder) = &self.recorder {
                is_running = stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout);
                recorder.flush(&mut capture);
            }
        })?;
        Ok((stop, thread))
    }

    /// Waits until the RNIC at `socket` has closed the sessions of the programs that have exited.
    /// Its shards have then counted and captured their last messages.
    fn wait_for_closed_sessions(&self, socket: &Path) {
        let Ok(rnic) = Rnic::attach_to_inspect(socket) else {
            return;
        };
        let mut pids = self.lock_programs().pids.clone();
        pids.retain(|pid| !Path::new("/proc").join(pid.to_string()).exists());
        pids.sort_unstable();
        let deadline = Instant::now() + SESSION_CLOSE_TIMEOUT;
        // Only the owner gets statistics. Closing this session also waits for every shard.
        while let Ok(statistics) = rnic.statistics()
            && (statistics.applications.iter()).any(|app| pids.binary_search(&app.pid).is_ok())
            && Instant::now() < deadline
        {
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Returns the sum of all counters, and the number of processes.
    fn create_report(&self) -> (ActivityReport, usize) {
        let programs = self.lock_programs();
        let mut report = programs.finished.clone();
        (programs.running.values()).for_each(|activity| report.add(activity));
        let mut pids = programs.pids.clone();
        pids.sort_unstable();
        pids.dedup();
        (report, pids.len())
    }
}

/// Runs `command`, which attaches to the RNIC at `socket`, or else embeds one. The inner error is
/// that of starting the program.
pub fn supervise(
    args: &SupervisorArgs,
    mut command: Command,
    socket: Option<&Path>,
) -> Result<io::Result<ExitCode>> {
    let supervisor = Arc::new(Supervisor {
        programs: Mutex::default(),
        recorder: args.capture.as_deref().map(Recorder::create).transpose()?,
    });
    let capture = (socket.filter(|_| args.capture.is_some()))
        .map(|socket| supervisor.clone().start_capture(socket))
        .transpose()
        .context("--capture")?;
    let directory = tempfile::tempdir_in(rnic_attach::ensure_runtime_directory()?)?;
    let (listener, variable) = SupervisorSocket::bind(&directory.path().join("exec.sock"))
        .with_context(|| format!("cannot create a socket in {:?}", directory.path()))?;
    command.envs([variable]);
    if args.check {
        command.env("RNIC_CHECK", "1");
    }
    let acceptor = supervisor.clone();
    spawn_without_signals("rnic-accept", move || acceptor.accept_programs(&listener))?;

    let status = match rnic_os::child::run_with_signal_forwarding(command) {
        Ok(status) => status,
        Err(error) => return Ok(Err(error)),
    };
    drop(directory);
    socket.inspect(|socket| supervisor.wait_for_closed_sessions(socket));
    if let Some((stop, thread)) = capture {
        drop(stop);
        let _ = thread.join();
    }
    let has_passed = write_results(args, &supervisor);
    Ok(Ok(match status.success() && !has_passed {
        true => ExitCode::FAILURE,
        false => rnic_os::child::propagate_status(status),
    }))
}

/// Returns whether the run meets every requirement of `args`, even if standard error is closed.
fn write_results(args: &SupervisorArgs, supervisor: &Supervisor) -> bool {
    let (report, process_count) = supervisor.create_report();
    let (mut out, mut errors) = (io::stderr(), Vec::new());
    rnic_os::log::flush();
    if args.stat {
        let _ = summary::write_summary(&mut out, &report, process_count);
    }
    match supervisor.recorder.as_ref().map(Recorder::finish) {
        Some(Ok(counts)) => drop(writeln!(out, "rnic: --capture: {counts}")),
        Some(Err(error)) => errors.push(format!("--capture: the file is incomplete: {error:#}")),
        None => {}
    }
    let has_payload = [report.counters.sent, report.counters.received]
        .iter()
        .any(|traffic| traffic.payload_bytes > 0 || traffic.atomics > 0);
    if args.require_rdma && !has_payload {
        errors.push(match process_count {
            0 => "--require-rdma: no payload went through the RNIC: no process opened it".into(),
            _ => "--require-rdma: no payload went through the RNIC".into(),
        });
    }
    if args.check && report.finding_count > 0 {
        errors.push(format!("--check: bugs reported: {}", report.finding_count));
    }
    for error in &errors {
        let _ = writeln!(out, "rnic: {error}");
    }
    errors.is_empty()
}
