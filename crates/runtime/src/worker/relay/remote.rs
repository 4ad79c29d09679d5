//! Relays to buses on a server. A relay stores a marker on the server and in the store, and so recognises its bus at
//! any address.

use super::{
    ID_PREFIX,
    loss::{self, CheckpointRecord},
    registry::{Registry, find_unused_id},
};
use crate::Error;
use sendoff_core::{BusError, Consumer, Lookup, RemoteBus};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::atomic::AtomicU64};
use tokio::sync::Mutex;

/// Followed by a relay id.
const RECORD_PREFIX: &str = "relay/bus/";
const MAX_RETIRED_MARKERS: usize = 16;

/// The bus that a relay feeds. A relay from release 0.1.0 has none.
#[derive(Default, Serialize, Deserialize)]
struct Binding {
    location: String,
    /// `None` until the server has been reached.
    marker: Option<String>,
    /// Newest first. A server that has one of these and lacks `marker` is a different server or an older copy.
    retired_markers: Vec<String>,
}

/// A relay whose bus differs from this worker's at most in its address.
struct Candidate<'a> {
    relay: &'a Consumer,
    location: &'a str,
    binding: Option<&'a Binding>,
}

pub(super) struct RemoteGuard {
    pub relay_id: String,
    /// How many batches this worker has tried to publish.
    pub batch_count: AtomicU64,
    /// The last marker that this worker found on its server.
    verified_marker: Mutex<Option<String>>,
}

impl RemoteGuard {
    /// The caller holds the registry's lock.
    pub async fn select_relay(registry: &Registry, bus: &dyn RemoteBus, default_id: String) -> Result<Self, Error> {
        let relays = registry.list_relays().await?;
        let mut bindings: BTreeMap<String, Binding> = registry.list_records(RECORD_PREFIX).await?;
        let unregistered: Vec<_> = bindings.extract_if(.., |relay_id, _| !relays.contains_key(relay_id)).collect();
        for (relay_id, _) in unregistered {
            registry.delete_record(loss::RECORD_PREFIX, &relay_id).await?;
            registry.delete_record(RECORD_PREFIX, &relay_id).await?;
        }
        let relay_id = if bus.is_named() {
            default_id
        } else {
            let candidates = relays.iter().map(|(relay_id, relay)| Candidate::new(relay, bindings.get(relay_id)));
            let candidates: Vec<_> = candidates.filter(|it| bus.matches_ignoring_address(it.location)).collect();
            let existing = find_relay(registry, bus, &candidates).await?;
            existing.map_or_else(|| find_unused_id(&default_id, &relays), |relay| relay.id.to_string())
        };
        if !bindings.contains_key(&relay_id) {
            let binding = Binding { location: bus.get_location(), ..Binding::default() };
            registry.put_record(RECORD_PREFIX, &relay_id, &binding).await?;
        }
        let guard = Self { relay_id, batch_count: AtomicU64::new(0), verified_marker: Mutex::default() };
        match guard.verify_server(registry, bus).await {
            Ok(()) | Err(Error::Bus(BusError::Unavailable(_))) => Ok(guard),
            Err(error) => Err(error),
        }
    }

    /// Fails if the relay now feeds another server. Otherwise ensures that this one has the relay's current marker.
    pub async fn verify_server(&self, registry: &Registry, bus: &dyn RemoteBus) -> Result<(), Error> {
        let mut verified_marker = self.verified_marker.lock().await;
        let mut bindings: BTreeMap<String, Binding> = registry.list_records(RECORD_PREFIX).await?;
        let mut binding = bindings.remove(&self.relay_id).unwrap_or_default();
        match &binding.marker {
            Some(marker) if bus.has_marker(marker).await? => {
                // A new location gets a new marker, which the old location lacks if this server is only a copy of it.
                if verified_marker.is_some() || binding.location == bus.get_location() {
                    *verified_marker = binding.marker;
                    return Ok(());
                }
            }
            Some(marker) => {
                let is_selected_by_name = bus.is_named() && verified_marker.is_none();
                if !is_selected_by_name && verified_marker.as_ref() != Some(marker) {
                    self.reject_retired_server(bus, &binding).await?;
                }
                if is_selected_by_name && binding.location != bus.get_location() {
                    // The operator chose a new server, which continues from the checkpoint and has lost nothing.
                    let position = registry.list_relays().await?.get(&self.relay_id).map_or(0, Consumer::position);
                    registry.put_record(loss::RECORD_PREFIX, &self.relay_id, &CheckpointRecord::new(position)).await?;
                }
            }
            None => {}
        }
        // The server is written first, so that it has every marker that the store can name.
        let retired_marker = binding.marker.replace(bus.create_marker().await?);
        binding.retired_markers.splice(..0, retired_marker);
        binding.retired_markers.truncate(MAX_RETIRED_MARKERS);
        binding.location = bus.get_location();
        registry.put_record(RECORD_PREFIX, &self.relay_id, &binding).await?;
        *verified_marker = binding.marker;
        Ok(())
    }

    async fn reject_retired_server(&self, bus: &dyn RemoteBus, binding: &Binding) -> Result<(), Error> {
        for marker in &binding.retired_markers {
            if bus.has_marker(marker).await? {
                let remedy = describe_remedy([&*self.relay_id]);
                let problem = format!("{} has moved to another server, or this one has older data", self.relay_id);
                return Err(Error::Misconfigured(format!("{problem}. {remedy}")));
            }
        }
        Ok(())
    }
}

impl<'a> Candidate<'a> {
    fn new(relay: &'a Consumer, binding: Option<&'a Binding>) -> Self {
        let location = binding.map_or(relay.id.trim_prefix(ID_PREFIX), |binding| &binding.location);
        Self { relay, location, binding }
    }

    fn get_marker(&self) -> Option<&str> {
        self.binding?.marker.as_deref()
    }

    /// For a server that lacks its marker: whether that server could be the replacement of the one that it fed.
    fn may_have_moved(&self) -> bool {
        let is_running = self.binding.is_some() && !self.relay.workers.is_empty();
        // It was registered a moment ago and has no heartbeat yet, or it has no progress to continue from.
        let is_unused = self.get_marker().is_some() && self.relay.lanes.iter().all(|lane| lane.processed == 0);
        !is_running && !is_unused
    }
}

/// `None` if the bus needs a new relay.
async fn find_relay<'a>(
    registry: &Registry,
    bus: &dyn RemoteBus,
    candidates: &[Candidate<'a>],
) -> Result<Option<&'a Consumer>, Error> {
    let location = bus.get_location();
    let at_location: Vec<_> = candidates.iter().filter(|candidate| candidate.location == location).collect();
    if let Some(unmarked) = at_location.iter().find(|candidate| candidate.get_marker().is_none()) {
        return Ok(Some(unmarked.relay));
    }
    let marked = match filter_marked(bus, candidates).await {
        Err(BusError::Unavailable(_)) if !at_location.is_empty() => Vec::new(),
        Err(BusError::Unavailable(cause)) => {
            let problem = format!("the bus is unavailable ({cause}) at an address that no relay has used");
            return Err(report_ambiguity(&problem, candidates));
        }
        outcome => outcome?,
    };
    let matching = if marked.is_empty() { at_location } else { marked };
    let named_after_location = matching.iter().find(|it| it.relay.id.trim_prefix(ID_PREFIX) == location);
    match (named_after_location, &matching[..]) {
        (Some(candidate), _) | (None, [candidate]) => Ok(Some(candidate.relay)),
        (None, []) => find_moved_relay(registry, bus, candidates).await,
        (None, _) => Err(report_ambiguity("several relays feed this bus", matching)),
    }
}

async fn filter_marked<'a, 'b>(
    bus: &dyn RemoteBus,
    candidates: &'b [Candidate<'a>],
) -> Result<Vec<&'b Candidate<'a>>, BusError> {
    let mut marked = Vec::new();
    for candidate in candidates {
        if let Some(marker) = candidate.get_marker()
            && bus.has_marker(marker).await?
        {
            marked.push(candidate);
        }
    }
    Ok(marked)
}

/// For a bus at a new address that has no marker of any candidate.
async fn find_moved_relay<'a>(
    registry: &Registry,
    bus: &dyn RemoteBus,
    candidates: &[Candidate<'a>],
) -> Result<Option<&'a Consumer>, Error> {
    let unmarked: Vec<_> = candidates.iter().filter(|candidate| candidate.get_marker().is_none()).collect();
    if let [candidate] = unmarked[..]
        && has_relayed_event(registry, bus, candidate.relay).await?
    {
        return Ok(Some(candidate.relay));
    }
    let moved: Vec<_> = candidates.iter().filter(|candidate| candidate.may_have_moved()).collect();
    if moved.is_empty() {
        return Ok(None);
    }
    Err(report_ambiguity("the bus is at a new address, and its data identifies no relay of this store", moved))
}

/// Whether one of the bus's newest events came from this store. Those that retention has deleted from the log can
/// still be the last event of a lane of `relay`.
async fn has_relayed_event(registry: &Registry, bus: &dyn RemoteBus, relay: &Consumer) -> Result<bool, Error> {
    for event_id in bus.list_recent_event_ids().await? {
        let mut last_events = relay.lanes.iter().filter_map(|lane| lane.last_event.as_ref());
        if last_events.any(|event| event.event_id == event_id)
            || !registry.store.find_entries(Lookup::Event(event_id)).await?.is_empty()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

fn report_ambiguity<'a>(problem: &str, candidates: impl IntoIterator<Item = &'a Candidate<'a>>) -> Error {
    let remedy = describe_remedy(candidates.into_iter().map(|candidate| candidate.relay.id.as_str()));
    Error::Misconfigured(format!("cannot select a relay: {problem}. {remedy}"))
}

fn describe_remedy<'a>(relay_ids: impl IntoIterator<Item = &'a str>) -> String {
    let parameters: Vec<_> = relay_ids.into_iter().map(|id| format!("`name={}`", id.trim_prefix(ID_PREFIX))).collect();
    format!(
        "To continue from that relay's checkpoint on this server, add {} to the bus URL; to send every event to it as \
         an additional server, add `name` with a new value",
        parameters.join(" or "),
    )
}
