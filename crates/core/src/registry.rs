use crate::{Envelope, Payload, PayloadError};
use std::{collections::BTreeMap, fmt};

type Parser<E> = Box<dyn Fn(&Envelope) -> Result<E, PayloadError> + Send + Sync>;

/// Maps event types to payload types, and those to one type `E` of yours, usually an enum.
///
/// ```
/// use sendoff_core::{Envelope, EventRegistry, Payload};
///
/// #[derive(serde::Deserialize)]
/// struct Placed { id: u64 }
/// impl Payload for Placed { const EVENT_TYPE: &str = "order.placed"; }
///
/// enum OrderEvent { Placed(Placed) }
///
/// let registry = EventRegistry::new().register(OrderEvent::Placed)?;
/// let event = Envelope::builder_raw("order.placed", r#"{"id":7}"#).build()?;
/// let OrderEvent::Placed(placed) = registry.parse(&event)?;
/// assert_eq!(placed.id, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct EventRegistry<E>(BTreeMap<&'static str, Parser<E>>);

/// Why an [`EventRegistry`] refused a type or an event.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RegistryError {
    /// Two payload types claim one event type.
    #[error("the event type {0} is registered twice")]
    Duplicate(&'static str),
    /// No payload type claims the event's type.
    #[error("unknown event type {found}; the known ones are: {}", known.join(", "))]
    Unknown {
        /// The event's type.
        found: String,
        /// Every registered type, sorted.
        known: Vec<&'static str>,
    },
    /// The type is known, but the payload could not be read.
    #[error("the payload cannot be read")]
    Payload(#[from] PayloadError),
}

impl<E> fmt::Debug for EventRegistry<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventRegistry").field(&self.0.keys()).finish()
    }
}

impl<E> Default for EventRegistry<E> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<E> EventRegistry<E> {
    /// A registry with no types.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `T` under its event type.
    pub fn register<T: Payload>(
        mut self,
        wrap: impl Fn(T) -> E + Send + Sync + 'static,
    ) -> Result<Self, RegistryError> {
        match self.0.insert(T::EVENT_TYPE, Box::new(move |event| event.parse_payload().map(&wrap))) {
            Some(_) => Err(RegistryError::Duplicate(T::EVENT_TYPE)),
            None => Ok(self),
        }
    }

    /// The registered event types, sorted.
    pub fn event_types(&self) -> Vec<&'static str> {
        self.0.keys().copied().collect()
    }

    /// Reads `event` as the payload type registered for it, upgrading it if it is old.
    pub fn parse(&self, event: &Envelope) -> Result<E, RegistryError> {
        let unknown = || RegistryError::Unknown { found: event.event_type().to_owned(), known: self.event_types() };
        Ok(self.0.get(event.event_type()).ok_or_else(unknown)?(event)?)
    }
}
