//! One subscription for the acknowledgements of a whole batch. The client's own JetStream publish has a channel, a random
//! subject and two timers for each message.

use async_nats::{Client, Message, StatusCode, SubscribeError, Subscriber, jetstream};
use futures_util::StreamExt;
use serde::{Deserialize, de::IgnoredAny};
use std::ops::Range;

pub(crate) enum Reply {
    Stored,
    /// A cluster has seen the id, and has not stored its message. After an election it may never do so.
    NotReplicated,
    Rejected(jetstream::Error),
    NoResponders,
}

#[derive(Deserialize)]
struct AckBody {
    stream: Option<IgnoredAny>,
    seq: Option<u64>,
    error: Option<jetstream::Error>,
}

impl Reply {
    /// `None` if no stream sent `message`. Any subscriber of the subject may reply.
    fn decode(message: &Message) -> Option<Self> {
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            return Some(Self::NoResponders);
        }
        match serde_json::from_slice(&message.payload).ok()? {
            AckBody { error: Some(error), .. } => Some(Self::Rejected(error)),
            AckBody { stream: Some(_), seq: Some(0), .. } => Some(Self::NotReplicated),
            AckBody { stream: Some(_), seq: Some(_), .. } => Some(Self::Stored),
            _ => None,
        }
    }
}

/// Serves one batch at a time.
pub(crate) struct AckInbox {
    prefix: String,
    subscription: Subscriber,
    /// The last tokens of the batch's reply subjects. None is used twice, so a late reply cannot count for another event.
    tokens: Range<u64>,
}

impl AckInbox {
    pub async fn subscribe(client: &Client) -> Result<Self, SubscribeError> {
        let prefix = client.new_inbox() + ".";
        Ok(Self { subscription: client.subscribe(format!("{prefix}*")).await?, prefix, tokens: 0..0 })
    }

    pub fn start_batch(&mut self, event_count: usize) {
        self.tokens = self.tokens.end..self.tokens.end + event_count as u64;
    }

    pub fn build_reply_subject(&self, index: usize) -> String {
        [&self.prefix, (self.tokens.start + index as u64).format_into(&mut core::fmt::NumBuffer::new())].concat()
    }

    /// The next reply, and the index of its event in the batch; `None` if the connection has closed. Cancel safe.
    pub async fn receive_reply(&mut self) -> Option<(usize, Reply)> {
        loop {
            let message = self.subscription.next().await?;
            let token = message.subject.strip_prefix(&self.prefix).and_then(|token| token.parse().ok());
            if let Some(token) = token.filter(|token| self.tokens.contains(token))
                && let Some(reply) = Reply::decode(&message)
            {
                return Some(((token - self.tokens.start) as usize, reply));
            }
        }
    }
}
