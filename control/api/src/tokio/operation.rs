//! The future of a work request.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::reactor::RegisteredQp;
use crate::work::Work;
use crate::{Buffer, Done, WorkError};

/// The completion of a work request that has been posted. It keeps its connection open.
///
/// Dropping it does not cancel the request: the connection frees the buffer when the request
/// completes, and its result is lost.
#[must_use = "this future has the result and the buffer; the request is posted in any case"]
pub struct Operation {
    qp: Arc<RegisteredQp>,
    /// `None` once the result has been returned.
    key: Option<usize>,
}

impl Operation {
    #[inline]
    pub(super) fn submit(qp: &Arc<RegisteredQp>, work: Work, buffer: Buffer) -> Self {
        Self {
            key: Some(qp.submit(work, buffer)),
            qp: qp.clone(),
        }
    }
}

impl Future for Operation {
    type Output = Result<Done, WorkError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let key = self.key.expect("`Operation` polled after completion");
        // A task whose operations are always complete must still yield to the others.
        let Poll::Ready(budget) = coop::poll_proceed(context) else {
            self.qp.report_runnable_task();
            return Poll::Pending;
        };
        let result = ready!(self.qp.poll_request(key, context.waker()));
        self.key = None;
        budget.made_progress();
        Poll::Ready(result)
    }
}

impl Drop for Operation {
    #[inline]
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.qp.detach(key);
        }
    }
}
