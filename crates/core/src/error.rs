use std::error::Error as StdError;

/// Any error that can cross threads.
pub type BoxError = Box<dyn StdError + Send + Sync + 'static>;

const MAX_TEXT_BYTES: usize = 4096;
const KEPT_START_BYTES: usize = 2048;

/// Text that every store accepts: no NUL, and at most 4 KiB. A longer one loses its middle, because a traceback has its
/// cause at one end.
pub fn sanitize_text(text: &str) -> String {
    let mut sanitized = text.replace('\0', "\u{fffd}");
    if sanitized.len() > MAX_TEXT_BYTES {
        let kept_end_bytes = MAX_TEXT_BYTES - KEPT_START_BYTES - '…'.len_utf8();
        let end = sanitized.ceil_char_boundary(sanitized.len() - kept_end_bytes);
        sanitized = format!("{}…{}", &sanitized[..sanitized.floor_char_boundary(KEPT_START_BYTES)], &sanitized[end..]);
    }
    sanitized
}

/// An error and its causes on one line, outermost first.
pub fn error_chain(error: &(dyn StdError + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        // Many errors repeat their source in their own message.
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Why a call failed. Messages name the remedy, and hold no payload or password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A value breaks a limit.
    #[error(transparent)]
    Invalid(#[from] InvalidInput),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The bus failed.
    #[error(transparent)]
    Bus(#[from] BusError),
    /// The settings contradict each other, or what the store holds.
    #[error("{0}")]
    Misconfigured(String),
    /// No consumer has this name.
    #[error("there is no subscriber named {0:?}; `sendoff subscriber list` shows them")]
    UnknownSubscriber(String),
    /// A rebuild needs events that are no longer in the log. Nothing was changed.
    #[error(
        "cannot rebuild {subscriber:?}: retention has deleted the log through position {pruned}, which had or may have \
         had events of its types; rebuild from `RebuildFrom::OldestKept` to go without them, and call \
         `Subscriber::keep_events` to keep later ones"
    )]
    EventsPruned {
        /// The subscriber's id.
        subscriber: String,
        /// The highest position that was pruned.
        pruned: crate::Position,
    },
    /// The clean-up of a rebuild returned this error. Nothing was changed.
    #[error("the clean-up failed, so the rebuild was rolled back")]
    CleanUpFailed(#[source] BoxError),
}

/// A value that breaks one of the [`limits`](crate::limits). Nothing was stored.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum InvalidInput {
    /// A text field has too many characters.
    #[error("{field} has {length} characters; the limit is {limit}")]
    TooLong { field: &'static str, length: usize, limit: usize },
    /// The payload or the metadata has too many bytes.
    #[error("{field} has {size} bytes; the limit is {limit}")]
    TooLarge { field: &'static str, size: usize, limit: usize },
    /// A field does not have the form that it needs.
    #[error("{field} must {rule}")]
    Malformed { field: &'static str, rule: &'static str },
    /// The payload or the metadata is not JSON, or could not be turned into it.
    #[error("{field} is not valid JSON")]
    Json { field: &'static str, source: serde_json::Error },
}

/// Why a store could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The database cannot be reached, or takes no writes for now. A write may or may not have happened.
    #[error("the store is unavailable")]
    Unavailable(#[source] BoxError),
    /// Someone else kept a lock or every connection for too long. Nothing was written; try again.
    #[error("the store is busy")]
    Busy(#[source] BoxError),
    /// The database refused the operation. Nothing was written.
    #[error("the store refused the operation")]
    Rejected(#[source] BoxError),
    /// An earlier statement failed, so the transaction was rolled back instead of committed.
    #[error("the transaction was rolled back, because an earlier statement in it failed")]
    RolledBack,
    /// A [grouped](crate::TransactionKind::Grouped) transaction could not share its group's commit. Nothing was written.
    /// Discard what it read, and repeat it in a transaction of its own.
    #[error("the transaction was rolled back, because it could not share its group's commit; repeat it")]
    GroupAborted,
    /// A restore or a failover has replaced events that this process had read. Nothing was written. Discard the
    /// positions and outbox ids that are in memory, and continue from the stored checkpoint.
    #[error("the database was restored or replaced after these events were read; continue from the stored checkpoint")]
    HistoryChanged,
    /// The tables are missing or old.
    #[error(
        "sendoff's tables{} are missing or older than version {required}; run `sendoff migrate`",
        schema.as_ref().map(|name| format!(" in the schema {name:?}")).unwrap_or_default()
    )]
    SchemaBehind {
        /// The version in the database; 0 if it has no tables, or if a statement found one missing.
        found: u32,
        /// The version that this code needs.
        required: u32,
        /// The schema in which the tables were expected, if the database has schemas.
        schema: Option<String>,
    },
    /// A newer release migrated this database to a format that does not support this code.
    #[error("the schema is at version {found} and this release knows only {known}; upgrade sendoff")]
    SchemaAhead {
        /// The version in the database.
        found: u32,
        /// The newest version that this code knows.
        known: u32,
    },
    /// A URL or setting is wrong. The message names the fix and holds no password.
    #[error("{0}")]
    Misconfigured(String),
    /// A stored row cannot be read.
    #[error("the store holds a row that cannot be read")]
    Corrupt(#[source] BoxError),
}

impl StoreError {
    /// For tables that were partly emptied, so that continuing could skip or repeat events. `cause` names the tables.
    pub fn from_inconsistent_tables(cause: &str) -> Self {
        Self::Misconfigured(format!(
            "{cause}, so a repair could skip or repeat events; restore all of sendoff's tables from one backup, or \
             empty all of them and run `sendoff migrate`"
        ))
    }

    /// For an optional `method` that the adapter does not implement.
    pub(crate) fn from_missing_method(method: &str) -> Self {
        Self::Misconfigured(format!("this store's adapter does not implement `{method}`"))
    }

    /// Whether the same call may succeed later with no one's help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Busy(_))
    }
}

/// Why a bus could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BusError {
    /// The bus cannot be reached, or takes no writes for now. It may or may not have taken the events.
    #[error("the bus is unavailable")]
    Unavailable(#[source] BoxError),
    /// Unread events fill the bus. Nothing was sent. The text names who holds it back.
    #[error("the bus is full: {0}")]
    Full(String),
    /// The bus will not take one event. Those before it in the batch were sent, and those after it were not.
    #[error("the bus refused an event")]
    Refused {
        /// The event's index in the batch.
        index: usize,
        /// The reason.
        source: BoxError,
    },
    /// A URL or setting is wrong. The message names the fix and holds no password.
    #[error("{0}")]
    Misconfigured(String),
}
