//! What one connection has no permission for. The server says so in an error that answers no request, so the request
//! itself would only time out.

use async_nats::{Event, ServerError};
use std::{collections::HashSet, sync::Arc};
use tokio::sync::watch;

const PUBLISH_PREFIX: &str = "Permissions Violation for Publish to \"";
const SUBSCRIPTION_PREFIX: &str = "Permissions Violation for Subscription to \"";

#[derive(Default)]
pub(crate) struct Denied {
    subjects: HashSet<String>,
    /// The connection subscribes only to inboxes.
    inbox: Option<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Denials(Arc<watch::Sender<Denied>>);

impl Denials {
    pub fn record_event(&self, event: Event) {
        let Event::ServerError(error) = event else { return };
        tracing::warn!(%error, "the NATS server reported an error");
        let ServerError::Other(text) = error else { return };
        let parse_subject = |prefix| Some(text.strip_prefix(prefix)?.split_once('"')?.0.to_owned());
        if let Some(subject) = parse_subject(PUBLISH_PREFIX) {
            self.0.send_if_modified(|denied| denied.subjects.insert(subject));
        } else if let Some(inbox) = parse_subject(SUBSCRIPTION_PREFIX) {
            self.0.send_modify(|denied| denied.inbox = Some(inbox));
        }
    }

    pub fn is_empty(&self) -> bool {
        let denied = self.0.borrow();
        denied.subjects.is_empty() && denied.inbox.is_none()
    }

    pub fn has_subject(&self, subject: &str) -> bool {
        self.0.borrow().subjects.contains(subject)
    }

    pub fn get_inbox(&self) -> Option<String> {
        self.0.borrow().inbox.clone()
    }

    /// Denials from before this call count as a change.
    pub fn watch_changes(&self) -> watch::Receiver<Denied> {
        let mut receiver = self.0.subscribe();
        if !self.is_empty() {
            receiver.mark_changed();
        }
        receiver
    }

    /// The output of `request`, which was published to `subject`; `None` if that is denied.
    pub async fn run_unless_denied<F: IntoFuture>(&self, subject: &str, request: F) -> Option<F::Output> {
        let denial = async { drop(self.0.subscribe().wait_for(|denied| denied.subjects.contains(subject)).await) };
        tokio::select! {
            biased;
            output = request => Some(output),
            () = denial => None,
        }
    }
}
