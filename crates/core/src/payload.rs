use crate::Envelope;
use serde::{Serialize, de::DeserializeOwned};
use std::{borrow::Cow, collections::BTreeMap};

/// A payload type that knows its event type, its version, and how to read its older versions.
///
/// The `sendoff` crate has a derive macro for it.
///
/// ```
/// use sendoff_core::{Envelope, Payload, Upgrades};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Deserialize)]
/// struct PaidV1 { dollars: u64 }
///
/// #[derive(Serialize, Deserialize)]
/// struct Paid { cents: u64 }
///
/// impl Payload for Paid {
///     const EVENT_TYPE: &str = "order.paid";
///     const SCHEMA_VERSION: u32 = 2;
///
///     fn upgrades() -> Upgrades {
///         Upgrades::new().from(1, |old: PaidV1| Paid { cents: old.dollars * 100 })
///     }
/// }
///
/// let old = Envelope::builder_raw("order.paid", r#"{"dollars":3}"#).build()?;
/// assert_eq!(old.parse_payload::<Paid>()?.cents, 300);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the payload of one event type",
    note = "add `#[derive(Payload, Deserialize)]` and `#[payload(event_type = \"...\")]` to it"
)]
pub trait Payload: DeserializeOwned + Send + 'static {
    /// The event type that carries this payload.
    const EVENT_TYPE: &'static str;

    /// The version of this type's shape.
    const SCHEMA_VERSION: u32 = 1;

    /// One upgrader for each older version.
    fn upgrades() -> Upgrades {
        Upgrades::new()
    }

    /// The ordering key that [`Envelope::of`] gives the event.
    fn key(&self) -> Option<String> {
        None
    }

    /// The tenant that [`Envelope::of`] gives the event.
    fn tenant_id(&self) -> Option<String> {
        None
    }
}

type Upgrader = Box<dyn Fn(&str) -> Result<String, serde_json::Error>>;

/// The steps that lead from a payload's older versions to its current one.
#[derive(Default)]
#[must_use]
pub struct Upgrades(BTreeMap<u32, Upgrader>);

impl Upgrades {
    /// No steps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the step from `version` to `version + 1`.
    ///
    /// `Old` and `New` may be `serde_json::Value`, which rounds numbers beyond 64 bits; your own types need not.
    pub fn from<Old: DeserializeOwned, New: Serialize>(
        mut self,
        version: u32,
        upgrade: impl Fn(Old) -> New + 'static,
    ) -> Self {
        self.0.insert(version, Box::new(move |json| serde_json::to_string(&upgrade(serde_json::from_str(json)?))));
        self
    }
}

/// Why a payload could not be read as the type asked for.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum PayloadError {
    /// The event is of another type.
    #[error("expected an event of type {expected}, got {found}")]
    WrongType { expected: &'static str, found: String },
    /// No variant of an enum of payloads has the event's type.
    #[error("expected an event of type {}, got {found}", expected.join(" or "))]
    UnknownType { expected: &'static [&'static str], found: String },
    /// Newer code wrote the event.
    #[error("{event_type} is at schema version {found} and this program knows only {known}; deploy a newer one")]
    TooNew { event_type: &'static str, found: u32, known: u32 },
    /// The chain of upgraders has a gap.
    #[error("{event_type} has no upgrader from schema version {from}")]
    MissingUpgrade { event_type: &'static str, from: u32 },
    /// The JSON does not fit the type. The text says what was expected and where, and quotes no value.
    #[error("the payload does not fit its type: {0}")]
    Undecodable(String),
}

impl PayloadError {
    /// serde quotes the value that it found before saying what it expected, and errors end up in logs.
    pub(crate) fn undecodable(error: serde_json::Error) -> Self {
        let text = error.to_string();
        Self::Undecodable(text.rfind(", expected ").map_or(&*text, |at| &text[at + 2..]).to_owned())
    }
}

pub(crate) fn parse<T: Payload>(event: &Envelope) -> Result<T, PayloadError> {
    let (event_type, found, known) = (T::EVENT_TYPE, event.schema_version(), T::SCHEMA_VERSION);
    if event.event_type() != event_type {
        return Err(PayloadError::WrongType { expected: event_type, found: event.event_type().to_owned() });
    }
    if found > known {
        return Err(PayloadError::TooNew { event_type, found, known });
    }
    let mut json = Cow::Borrowed(event.payload());
    if found < known {
        let upgrades = T::upgrades();
        for from in found..known {
            let step = upgrades.0.get(&from).ok_or(PayloadError::MissingUpgrade { event_type, from })?;
            json = step(&json).map_err(PayloadError::undecodable)?.into();
        }
    }
    serde_json::from_str(&json).map_err(PayloadError::undecodable)
}
