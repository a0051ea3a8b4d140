//! The inspector: requests that span applications. Statistics, capture and management datagrams.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter;
use std::time::SystemTime;

use rnic_link::{Capture, CapturedFrame};
use rnic_protocol::{
    ConnectionPage, ConnectionReport, Cursor, Datagram, Error, Frame, Inspect, Reply, Result,
    ShardReport,
};
use rnic_queues::AppId;
use rnic_roce::{GSI_QP, Header};
use rnic_shard::{Command, DatagramCommand, RingCommand, TcpCommand};

use crate::call::{CallStatus, Continuation};
use crate::shards::Shards;
use rnic_protocol::checks::require;

/// The number of frames that a capture buffers for its reader.
const CAPTURE_CAPACITY: usize = 8192;
const MAX_FRAMES_PER_REPLY: usize = 512;
/// Exceeds the maximum frame length, so that no frame is truncated.
const SNAP_LEN: usize = 66 << 10;

/// The frames that have left the shards' queue, and that one application has yet to read.
struct CaptureReader {
    frames: VecDeque<Frame>,
    /// The number of frames that did not fit in `frames`.
    dropped_count: u64,
    /// The value of [`Capture::missed_count`] when it started.
    initial_missed_count: u64,
}

pub(crate) struct Inspector {
    /// The wall-clock time at which the shards' clocks were zero.
    start_time: SystemTime,
    /// Shards' responses, by the token of the request that waits for them.
    reports: BTreeMap<u64, Vec<ShardReport>>,
    pages: BTreeMap<u64, ConnectionPage>,
    /// Present while `capture_readers` is not empty.
    capture: Option<Capture>,
    capture_readers: BTreeMap<AppId, CaptureReader>,
    datagram_readers: BTreeSet<AppId>,
}

impl Inspector {
    pub fn new(start_time: SystemTime) -> Self {
        Self {
            start_time,
            reports: BTreeMap::new(),
            pages: BTreeMap::new(),
            capture: None,
            capture_readers: BTreeMap::new(),
            datagram_readers: BTreeSet::new(),
        }
    }

    /// `token` must be unique: it matches the shards' responses to this request.
    pub fn handle_request(
        &mut self,
        shards: &mut Shards,
        app: AppId,
        token: u64,
        request: Inspect,
    ) -> Result<CallStatus> {
        Ok(match request {
            Inspect::Statistics => {
                shards.broadcast(|| Command::Report { token });
                CallStatus::continue_after(
                    shards.create_global_barrier(),
                    Continuation::Statistics(token),
                )
            }
            Inspect::Connections(Cursor { shard, from }) => {
                let shard_count = shards.count();
                require(
                    shard < shard_count,
                    format_args!(
                        "the cursor names shard {shard}, but the shard count is {shard_count}"
                    ),
                )?;
                shards.send(
                    shard,
                    Command::ListConnections {
                        token,
                        start_index: from,
                    },
                );
                CallStatus::continue_after(
                    shards.create_barrier([shard]),
                    Continuation::Connections(token),
                )
            }
            Inspect::StartCapture => {
                self.start_capture(shards, app)?;
                CallStatus::reply_after_all_shards(shards, Reply::Done)
            }
            Inspect::ReadCapture => CallStatus::Ready(self.read_capture(app)?),
            Inspect::StopCapture => {
                self.stop_capture(shards, app);
                CallStatus::DONE
            }
            Inspect::ReceiveDatagrams => {
                self.datagram_readers.insert(app);
                shards.enable_datagrams();
                CallStatus::reply_after_all_shards(shards, Reply::Done)
            }
            Inspect::QueuePairs(_) => return Err(Error::unfitting()),
            Inspect::SendDatagram(Datagram { local, remote, mad }) => {
                let header = Header::for_mad(local, remote, GSI_QP);
                require(
                    header.is_valid(),
                    format_args!("{local} and {remote} differ in their IP version"),
                )?;
                shards.send_to_gateway(DatagramCommand::SendMad(header, mad));
                CallStatus::DONE
            }
        })
    }

    /// The queue of the running capture.
    pub fn capture(&self) -> Option<&Capture> {
        self.capture.as_ref()
    }

    fn start_capture(&mut self, shards: &mut Shards, app: AppId) -> Result<()> {
        let reason = "the application has already started a capture";
        require(!self.capture_readers.contains_key(&app), reason)?;
        self.distribute_frames(CAPTURE_CAPACITY);
        let capture = self.capture.get_or_insert_with(|| {
            let capture = Capture::new(CAPTURE_CAPACITY, SNAP_LEN);
            shards.broadcast(|| Command::Tcp(TcpCommand::Capture(Some(capture.clone()))));
            shards.broadcast_to_local(&RingCommand::Capture(true));
            capture
        });
        let reader = CaptureReader {
            frames: VecDeque::new(),
            dropped_count: 0,
            initial_missed_count: capture.missed_count(),
        };
        self.capture_readers.insert(app, reader);
        Ok(())
    }

    /// Moves up to `max_count` frames from the shards' queue to every reader.
    fn distribute_frames(&mut self, max_count: usize) {
        let copy_frame = |frame: CapturedFrame| Frame {
            time: self.start_time + frame.timestamp,
            length: frame.len,
            bytes: frame.bytes.to_vec(),
        };
        let frames = iter::from_fn(|| self.capture.as_ref()?.read_next(copy_frame));
        for frame in frames.take(max_count) {
            let copies = iter::repeat_n(frame, self.capture_readers.len());
            for (reader, copy) in self.capture_readers.values_mut().zip(copies) {
                match reader.frames.len() < CAPTURE_CAPACITY {
                    true => reader.frames.push_back(copy),
                    false => reader.dropped_count += 1,
                }
            }
        }
    }

    fn read_capture(&mut self, app: AppId) -> Result<Reply> {
        self.distribute_frames(MAX_FRAMES_PER_REPLY);
        let (capture, reader) = (self
            .capture
            .as_ref()
            .zip(self.capture_readers.get_mut(&app)))
        .ok_or_else(|| Error::invalid("the application has not started a capture"))?;
        let count = reader.frames.len().min(MAX_FRAMES_PER_REPLY);
        let missed_count = capture.missed_count() - reader.initial_missed_count;
        let frames = reader.frames.drain(..count).collect();
        Ok(Reply::Frames(frames, missed_count + reader.dropped_count))
    }

    fn stop_capture(&mut self, shards: &mut Shards, app: AppId) {
        if self.capture_readers.remove(&app).is_some() && self.capture_readers.is_empty() {
            self.capture = None;
            shards.broadcast(|| Command::Tcp(TcpCommand::Capture(None)));
            shards.broadcast_to_local(&RingCommand::Capture(false));
        }
    }

    /// Ends the capture and the datagram subscription of a closed session.
    pub fn remove_app(&mut self, shards: &mut Shards, app: AppId) {
        self.stop_capture(shards, app);
        self.datagram_readers.remove(&app);
    }

    pub fn iter_datagram_readers(&self) -> impl Iterator<Item = AppId> {
        self.datagram_readers.iter().copied()
    }

    pub fn add_report(&mut self, token: u64, report: ShardReport) {
        self.reports.entry(token).or_default().push(report);
    }

    /// Returns the reports for `token` in shard order, once all `shard_count` have arrived.
    pub fn take_reports(&mut self, token: u64, shard_count: usize) -> Option<Vec<ShardReport>> {
        self.reports
            .get(&token)
            .filter(|reports| reports.len() == shard_count)?;
        let mut reports = self.reports.remove(&token)?;
        reports.sort_by_key(|report| report.index);
        Some(reports)
    }

    /// `next_index` is where the list continues on `shard`, or `None` at its end. The local
    /// connections follow the last shard's.
    pub fn add_page(
        &mut self,
        token: u64,
        shard: usize,
        connections: Vec<ConnectionReport>,
        next_index: Option<u32>,
    ) {
        let next = match next_index {
            Some(from) => Cursor { shard, from },
            None => Cursor {
                shard: shard + 1,
                from: 0,
            },
        };
        let next = Some(next);
        self.pages
            .insert(token, ConnectionPage { connections, next });
    }

    pub fn take_page(&mut self, token: u64) -> Option<ConnectionPage> {
        self.pages.remove(&token)
    }
}
