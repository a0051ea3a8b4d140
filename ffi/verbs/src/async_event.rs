//! Asynchronous events of the device, QPs, CQs and SRQs.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use rnic_api::raw::{DeviceEvent, Event, QpEvent};

use crate::check::events::count_event;
use crate::cq::{CQS, Cq};
use crate::device::{Context, PORT};
use crate::process::Process;
use crate::qp::{self, QPS, Qp};
use crate::srq::{SRQS, Srq};
use crate::sys::*;

type Element = ibv_async_event__bindgen_ty_1;

fn translate_event(process: &'static Process, event: Event) -> Option<ibv_async_event> {
    let (event_type, element) = match event {
        Event::CqOverflow { cq } => {
            let element = CQS.get(process).with(cq, |cq| {
                cq.count_event();
                Element {
                    cq: cq.as_c().cast(),
                }
            });
            (IBV_EVENT_CQ_ERR, element?)
        }
        Event::SrqLimit { srq } => {
            let element = SRQS.get(process).with(srq, |srq| {
                count_event(process, &srq.events, format_args!("SRQ {}", srq.raw.id()));
                Element { srq: srq.as_c() }
            });
            (IBV_EVENT_SRQ_LIMIT_REACHED, element?)
        }
        Event::Qp { qp: id, event } => {
            let event_type = match event {
                QpEvent::Fatal => IBV_EVENT_QP_FATAL,
                QpEvent::AccessError => IBV_EVENT_QP_ACCESS_ERR,
                QpEvent::RequestError => IBV_EVENT_QP_REQ_ERR,
                QpEvent::Drained => IBV_EVENT_SQ_DRAINED,
                QpEvent::LastReceive => IBV_EVENT_QP_LAST_WQE_REACHED,
                QpEvent::ReceiveLimit => return None,
            };
            qp::log_qp_error(process, id);
            let element = QPS.get(process).with(id, |qp| {
                count_event(process, &qp.events, format_args!("QP {id}"));
                Element { qp: qp.as_qp() }
            });
            (event_type, element?)
        }
        Event::Device(event) => {
            let (event_type, port_num) = match event {
                DeviceEvent::PortDown => (IBV_EVENT_PORT_ERR, PORT),
                DeviceEvent::PortActive => (IBV_EVENT_PORT_ACTIVE, PORT),
                DeviceEvent::Stopped => (IBV_EVENT_DEVICE_FATAL, 0),
            };
            let mut element = Element::default();
            element.port_num = port_num.into();
            (event_type, element)
        }
        _ => return None,
    };
    Some(ibv_async_event {
        element,
        event_type,
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: &Context,
    out: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    let event = (context.events).wait_for_event("ibv_get_async_event", |process, event| {
        Ok(translate_event(process, event))
    });
    event.map(|event| out.write(event)).map_or(-1, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    let element = event.element;
    // SAFETY: `translate_event` set the union member for `event_type`, and the object cannot be
    // destroyed before this acknowledgment.
    let events = unsafe {
        match event.event_type {
            IBV_EVENT_CQ_ERR => Cq::from_c(element.cq).map(|cq| &cq.events),
            IBV_EVENT_SRQ_LIMIT_REACHED => Srq::from_c(element.srq).map(|srq| &srq.events),
            IBV_EVENT_PORT_ERR | IBV_EVENT_PORT_ACTIVE | IBV_EVENT_DEVICE_FATAL => None,
            _ => Qp::from_c(element.qp).map(|qp| &qp.events),
        }
    };
    events.inspect(|events| events.acknowledge(1));
}
