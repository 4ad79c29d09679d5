//! Reconciles `--type` with the types that a subscriber is registered for.

use crate::output::stderr;
use anyhow::{Result, bail};
use sendoff::{Sendoff, SubscriberId, TypeFilter, ports::ConsumerKind};

/// The types to run with. Fewer than the stored ones would leave the others waiting for ever.
pub async fn select_types(
    sendoff: &Sendoff,
    name: &SubscriberId,
    kind: ConsumerKind,
    given: Option<TypeFilter>,
) -> Result<TypeFilter> {
    let stored = sendoff.store()?.list_consumers(Some(std::slice::from_ref(name))).await?.pop();
    // The worker refuses a name of another kind.
    let Some(stored) = stored.filter(|stored| stored.kind == kind) else {
        return Ok(given.unwrap_or_else(TypeFilter::all));
    };
    if let Some(given) = given.as_ref().filter(|given| !given.covers(&stored.types)) {
        bail!(
            "{name:?} is registered for [{}], which is more than [{given}]; leave out --type, use another name, \
                 or narrow it with `sendoff subscriber types {name:?} '{}'`",
            stored.types,
            given.patterns().join("' '"),
        );
    }
    if stored.paused {
        stderr::note(&format!("{name} is paused, and gets nothing until `sendoff subscriber resume {name:?}`"));
    }
    Ok(given.unwrap_or(stored.types))
}
