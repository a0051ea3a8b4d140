//! CQs and completion channels.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rnic_api::raw::{self, CqConfig, Event, ObjectKind};

use crate::call::{self, Result, require};

use crate::check;
use crate::device::Context;
use crate::event_loop;
use crate::event_queue::EventQueue;
use crate::object::{LiveObject, Object, Owned, Registry, UnackedEvents, field, require_unused};
use crate::process::{Process, ProcessLocal};

use crate::sys::*;

pub struct ChannelState {
    _live: LiveObject,
    queue: Arc<EventQueue>,
    cq_count: AtomicUsize,
}

pub type CompletionChannel = Object<ibv_comp_channel, ChannelState>;

impl CompletionChannel {
    pub fn new<'a>(context: &Context) -> Result<&'a Self> {
        let queue = EventQueue::new(context.process)?;
        let c = ibv_comp_channel {
            context: context.as_c(),
            fd: queue.fd,
            refcnt: 0,
        };
        let cq_count = AtomicUsize::new(0);
        Ok(Self::create(
            c,
            ChannelState {
                _live: LiveObject::new(context.process, ObjectKind::CompletionChannel),
                queue,
                cq_count,
            },
        ))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: &Context) -> *mut ibv_comp_channel {
    call::return_pointer("ibv_create_comp_channel", || {
        Ok(CompletionChannel::new(context)?.as_c())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_comp_channel(channel: Owned<CompletionChannel>) -> c_int {
    call::return_errno("ibv_destroy_comp_channel", || {
        let state = channel.get()?;
        let in_use = state.cq_count.load(Ordering::Acquire) > 0;
        require_unused(in_use, "a CQ")?;
        state.queue.close();
        channel.free();
        Ok(())
    })
}

/// The current completion of the `ibv_start_poll` interface.
#[derive(Default)]
pub struct Cursor {
    /// Held from a successful `ibv_start_poll` to `ibv_end_poll`.
    pub polling: Mutex<()>,
    pub current: Cell<ibv_wc>,
}

pub struct CqState {
    _live: LiveObject,
    pub raw: raw::Cq,
    pub process: &'static Process,
    /// Counts both completion events and asynchronous events.
    pub events: UnackedEvents,
    pub cursor: Cursor,
}

/// Every CQ is an `ibv_cq_ex`, which starts with the fields of `ibv_cq`.
pub type Cq = Object<ibv_cq_ex, CqState>;

/// The live objects, by the ID that their events carry.
pub static CQS: ProcessLocal<Registry<raw::CqId, Cq>> = ProcessLocal::new();

fn check_depth(depth: u32) -> Result<()> {
    require(depth > 0, "cqe must be at least 1")
}

impl Cq {
    pub fn new<'a>(
        context: &Context,
        depth: u32,
        cq_context: *mut c_void,
        channel: Option<&CompletionChannel>,
        vector: u32,
    ) -> Result<&'a Self> {
        let (process, vector_count) = (context.process, field!(context, num_comp_vectors).get());
        check_depth(depth)?;
        let reason =
            format_args!("comp_vector {vector} is not less than num_comp_vectors ({vector_count})");
        require(vector < vector_count as u32, reason)?;
        let notify = channel.map(|channel| channel.queue.channel()).transpose()?;
        let raw = process.rnic.create_cq(&CqConfig {
            depth,
            notify: notify.as_ref(),
            events: Some(&context.events.channel()?),
        })?;
        channel.map(|channel| channel.cq_count.fetch_add(1, Ordering::AcqRel));
        let c = ibv_cq_ex {
            context: context.as_c(),
            channel: channel.map_or(ptr::null_mut(), Object::as_c),
            cq_context,
            handle: raw.id().0,
            cqe: raw.depth() as c_int,
            ..Default::default()
        };
        let state = CqState {
            _live: LiveObject::new(process, ObjectKind::Cq),
            raw,
            process,
            events: UnackedEvents::default(),
            cursor: Cursor::default(),
        };
        let cq = Self::create(c, state);
        // SAFETY: `ibv_destroy_cq` removes the CQ from the registry before it frees it.
        unsafe { CQS.get(process).insert(cq.raw.id(), cq) };
        cq.track_depth();
        Ok(cq)
    }

    fn track_depth(&self) {
        if let Some(mut tracker) = check::lock_tracker(self.process) {
            tracker.set_cq_depth(self.raw.id(), self.raw.depth());
        }
    }

    /// Counts an event that the program is about to receive.
    pub fn count_event(&self) {
        let name = format_args!("CQ {}", self.raw.id());
        check::events::count_event(self.process, &self.events, name);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: &Context,
    depth: u32,
    cq_context: *mut c_void,
    channel: Option<&CompletionChannel>,
    vector: u32,
) -> *mut ibv_cq_ex {
    call::return_pointer("ibv_create_cq", || {
        Ok(Cq::new(context, depth, cq_context, channel, vector)?.as_c())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: &Cq, depth: u32) -> c_int {
    call::return_errno("ibv_resize_cq", || {
        check_depth(depth)?;
        // This never shrinks the CQ. It precedes the count because, as a control call, it also
        // completes the datagrams that wait for a route.
        cq.raw.resize(depth)?;
        field!(cq, cqe).set(cq.raw.depth() as c_int);
        cq.track_depth();
        let count = cq.raw.count_completions();
        let reason = format_args!("cqe {depth} is less than the CQ's {count} completions");
        require(depth as usize >= count, reason)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_cq(owned: Owned<Cq>) -> c_int {
    call::return_errno("ibv_destroy_cq", || {
        let cq = owned.get()?;
        require_unused(cq.raw.in_use(), "a QP")?;
        check::events::require_acks(cq.process, &cq.events)?;
        CQS.get(cq.process).remove(cq.raw.id());
        cq.events.wait();
        if let Some(mut tracker) = check::lock_tracker(cq.process) {
            tracker.remove_cq(cq.raw.id());
        }
        // SAFETY: the field is null or a channel that this CQ still holds a count on, so it is live.
        let channel = unsafe { CompletionChannel::from_c(field!(cq, channel).get()) };
        owned.free();
        channel.map(|channel| channel.cq_count.fetch_sub(1, Ordering::AcqRel));
        Ok(())
    })
}

pub extern "C" fn req_notify_cq(cq: &Cq, solicited_only: c_int) -> c_int {
    call::return_errno("ibv_req_notify_cq", || {
        cq.raw.arm(solicited_only != 0);
        event_loop::expect_cq_event();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: &CompletionChannel,
    out: &mut MaybeUninit<*mut ibv_cq_ex>,
    cq_context: &mut MaybeUninit<*mut c_void>,
) -> c_int {
    let event = channel
        .queue
        .wait_for_event("ibv_get_cq_event", |process, event| {
            let Event::Completion { cq } = event else {
                return Ok(None);
            };
            Ok(CQS.get(process).with(cq, |cq| {
                cq.count_event();
                (cq.as_c(), field!(cq, cq_context).get())
            }))
        });
    let Some(event) = event else { return -1 };
    out.write(event.0);
    cq_context.write(event.1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: &Cq, events: c_uint) {
    cq.events.acknowledge(events);
}
