//! `sendoff subscriber`.

use crate::{
    output::{self, Table, stderr, text},
    session::Session,
    status,
};
use anyhow::Result;
use sendoff::{
    TypeFilter,
    admin::{ResetTo, SubscriberStatus},
};
use serde_json::json;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the subscribers, relays and drains
    List,
    /// Stop delivering to a subscriber. Its events are kept
    Pause { name: String },
    /// Deliver to a paused subscriber again
    Resume { name: String },
    /// Move a subscriber back or forward in the log
    Reset {
        name: String,
        /// `beginning`, `now`, a position to continue after, or a time such as 2030-01-31T09:00:00Z
        #[arg(long, value_name = "WHERE", default_value = "beginning")]
        to: ResetTo,
    },
    /// Delete a subscriber, with its progress and its dead letters
    Remove {
        name: String,
        /// Remove it from this bus instead of the store: redis://HOST:PORT
        #[arg(long, value_name = "URL")]
        bus: Option<String>,
    },
    /// Replace a subscriber's event types. This is the only way to narrow them
    Types {
        name: String,
        /// A name, a prefix such as 'order.*', or '*'
        #[arg(required = true, value_name = "PATTERN")]
        patterns: Vec<String>,
    },
}

impl Command {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let sendoff = match &self {
            Self::Remove { bus: Some(bus), .. } => session.bus(bus).await?,
            _ => session.store().await?,
        };
        let admin = sendoff.admin();
        let (text, json) = match self {
            Self::List => return list(&admin.status().await?.subscribers, session.json),
            Self::Pause { name } => {
                admin.pause(&name).await?;
                (format!("paused {name}"), json!({ "id": name, "paused": true }))
            }
            Self::Resume { name } => {
                admin.resume(&name).await?;
                (format!("resumed {name}"), json!({ "id": name, "paused": false }))
            }
            Self::Reset { name, to } => {
                // The library logs the same warnings, but `RUST_LOG` can hide those.
                stderr::mute_logs();
                let report = admin.reset(&name, to).await?;
                for warning in report.list_warnings() {
                    stderr::note(&format!("warning: {warning}"));
                }
                (format!("{name} continues after position {}", report.position), json!(report))
            }
            Self::Remove { name, bus } => {
                match bus {
                    Some(_) => admin.remove_from_bus(&name).await?,
                    None => admin.remove(&name).await?,
                }
                (format!("removed {name}"), json!({ "id": name, "removed": true }))
            }
            Self::Types { name, patterns } => {
                let types = TypeFilter::new(patterns)?;
                admin.set_types(&name, types.clone()).await?;
                (format!("{name} takes {types}"), json!({ "id": name, "types": types }))
            }
        };
        session.confirm(&text, &json)
    }
}

fn list(subscribers: &[SubscriberStatus], json: bool) -> Result<()> {
    if json {
        return output::json_lines(subscribers);
    }
    if subscribers.is_empty() {
        stderr::note("no subscribers yet");
    }
    let mut table = Table::new(["SUBSCRIBER", "KIND", "POSITION", "PROCESSED", "UPDATED", "WORKERS", "TYPES"]);
    table.print(subscribers.iter().map(|it| {
        let (position, processed) = (it.position.to_string(), it.processed.to_string());
        let (kind, updated) = (it.kind.as_str().to_owned(), text::time(it.updated_at));
        [it.id.clone(), kind, position, processed, updated, status::workers(it), it.types.to_string()]
    }))
}
