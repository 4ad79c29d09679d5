//! The chosen dead letters of the store or of a bus, behind one set of calls.

use super::{Letter, Selection};
use crate::session::Session;
use anyhow::{Result, anyhow, ensure};
use sendoff::{
    Failure, FailureFilter, Sendoff,
    admin::{Blocker, ErrorGroup, identify_cause},
    ports::BusDeadLetter,
};
use std::collections::BTreeSet;

const PAGE: usize = 500;
const MAX_WAITING_COUNT: usize = 20;

/// What an operator does with the selected dead letters.
#[derive(PartialEq)]
pub enum DeadLetterAction {
    Replay,
    Resolve { by: String },
}

pub struct Source {
    sendoff: Sendoff,
    on_bus: bool,
    filter: FailureFilter,
    /// Empty for any id.
    ids: BTreeSet<String>,
    /// For the store it is a part of `filter`.
    bus_cause: Option<String>,
}

impl Source {
    pub async fn open(session: &mut Session, bus: Option<&str>, filter: FailureFilter, ids: &[String]) -> Result<Self> {
        if let Some(bus) = bus {
            return Ok(Self {
                sendoff: session.bus(bus).await?,
                on_bus: true,
                filter,
                ids: ids.iter().cloned().collect(),
                bus_cause: None,
            });
        }
        let number = |id: &String| {
            let wrong = |_| anyhow!("{id:?} is not the number of a dead letter; for one on a bus, add --bus URL");
            id.parse::<i64>().map_err(wrong)
        };
        let numbers = ids.iter().map(number).collect::<Result<BTreeSet<_>>>()?;
        let filter = FailureFilter { ids: (!ids.is_empty()).then(|| numbers.iter().copied().collect()), ..filter };
        Ok(Self {
            sendoff: session.store().await?,
            on_bus: false,
            filter,
            ids: numbers.iter().map(i64::to_string).collect(),
            bus_cause: None,
        })
    }

    /// [`open`](Self::open), with the ids and the cause of `selection`.
    pub async fn select(
        session: &mut Session,
        bus: Option<&str>,
        filter: FailureFilter,
        selection: &Selection,
    ) -> Result<Self> {
        let mut source = Self::open(session, bus, filter, &selection.ids).await?;
        match &selection.cause {
            Some(cause) if !source.on_bus => {
                source.filter = source.sendoff.admin().narrow_to_cause(&source.filter, cause).await?
            }
            cause => source.bus_cause.clone_from(cause),
        }
        Ok(source)
    }

    fn is_selected(&self, letter: &BusDeadLetter) -> bool {
        (self.ids.is_empty() || self.ids.contains(&letter.id))
            && self.bus_cause.as_ref().is_none_or(|cause| identify_cause(&letter.error) == *cause)
    }

    pub async fn group_errors(&self) -> Result<Vec<ErrorGroup>> {
        let admin = self.sendoff.admin();
        if !self.on_bus {
            return Ok(admin.group_errors(&self.filter).await?);
        }
        ensure!(self.ids.is_empty(), "a bus's errors cannot be selected by id; leave the ids out");
        let mut groups = admin.group_bus_errors(&self.filter).await?;
        groups.retain(|group| self.bus_cause.as_ref().is_none_or(|cause| group.cause == *cause));
        Ok(groups)
    }

    /// Adds the row that the only selected one waits for, and the first rows that wait for it.
    pub async fn describe_queue(&self, letter: &mut Letter) -> Result<()> {
        let Letter::Store(letter) = letter else { return Ok(()) };
        let (admin, rows) = (self.sendoff.admin(), self.sendoff.dlq().get_failed_events(&self.filter, 1).await?);
        if let Some(row) = rows.first() {
            letter.blocked_by = admin.find_blocker(row).await?.as_ref().map(Blocker::from);
            letter.waiting = admin.list_waiting(row, MAX_WAITING_COUNT).await?.iter().map(Blocker::from).collect();
        }
        Ok(())
    }

    /// Up to `limit` of those after `last`. It is empty only at the end.
    pub async fn page(&self, last: Option<&Letter>, limit: usize) -> Result<Vec<Letter>> {
        let mut after = last.map(Letter::id);
        if !self.on_bus {
            let rows = self.list_rows(after.map(|id| id.parse()).transpose()?, limit.min(PAGE)).await?;
            return Ok(rows.into_iter().map(Letter::from).collect());
        }
        // Ids tell where their letters are, so the rest of the stream need not be read.
        let times = || self.ids.iter().filter_map(|id| parse_millis(id));
        after = after.or_else(|| Some(format!("{}-0", times().min()?.checked_sub(1)?)));
        loop {
            if !self.ids.is_empty() && after.as_deref().and_then(parse_millis) > times().max() {
                return Ok(Vec::new());
            }
            let mut page = self.sendoff.admin().bus_dead_letters(&self.filter, after.as_deref(), PAGE).await?;
            after = page.last().map(|letter| letter.id.clone());
            page.retain(|letter| self.is_selected(letter));
            if !page.is_empty() || after.is_none() {
                return Ok(page.into_iter().take(limit).map(Letter::from).collect());
            }
        }
    }

    /// A cause can select every row by its id, so each call sends the store only the next of the sorted ids.
    async fn list_rows(&self, after: Option<i64>, limit: usize) -> Result<Vec<Failure>> {
        let (dlq, mut filter) = (self.sendoff.dlq(), FailureFilter { after, ..self.filter.clone() });
        let Some(ids) = filter.ids.take() else { return Ok(dlq.get_failed_events(&filter, limit).await?) };
        for batch in ids[ids.partition_point(|&id| Some(id) <= after)..].chunks(PAGE) {
            filter.ids = Some(batch.to_vec());
            let rows = dlq.get_failed_events(&filter, limit).await?;
            if !rows.is_empty() {
                return Ok(rows);
            }
        }
        Ok(Vec::new())
    }

    /// Explains an empty result. It is no error, because a script may run before the subscriber's first start.
    pub async fn note_unknown_subscriber(&self) -> Result<()> {
        let (admin, Some(id)) = (self.sendoff.admin(), &self.filter.subscriber) else { return Ok(()) };
        let is_known = if self.on_bus { admin.has_bus_subscriber(id).await? } else { admin.has_subscriber(id).await? };
        if !is_known {
            crate::stderr::note(&format!("there is no subscriber named {:?}", id.as_str()));
        }
        Ok(())
    }

    /// The ids that were asked for and match nothing.
    pub async fn list_missing_ids(&self) -> Result<Vec<String>> {
        let (mut missing, mut last) = (self.ids.clone(), None);
        while !missing.is_empty() {
            let mut page = self.page(last.as_ref(), PAGE).await?;
            for letter in &page {
                missing.remove(&letter.id());
            }
            last = page.pop();
            if last.is_none() {
                break;
            }
        }
        Ok(missing.into_iter().collect())
    }

    pub async fn count(&self) -> Result<u64> {
        Ok(if self.on_bus {
            self.bus_ids().await?.len() as u64
        } else {
            self.sendoff.dlq().count(&self.filter).await?
        })
    }

    /// Returns how many were changed, and how many matched but could not be.
    pub async fn apply_action(&self, action: &DeadLetterAction) -> Result<(u64, u64)> {
        if !self.on_bus {
            let settled = match action {
                DeadLetterAction::Replay => self.sendoff.dlq().replay(&self.filter).await?,
                DeadLetterAction::Resolve { by } => self.sendoff.dlq().resolve(&self.filter, by).await?,
            };
            return Ok((settled, 0));
        }
        let (admin, ids) = (self.sendoff.admin(), self.bus_ids().await?);
        let settled = match action {
            DeadLetterAction::Replay => admin.replay_bus_dead_letters(&ids).await?,
            DeadLetterAction::Resolve { .. } => admin.resolve_bus_dead_letters(&ids).await?,
        };
        Ok((settled, (ids.len() as u64).saturating_sub(settled)))
    }

    async fn bus_ids(&self) -> Result<Vec<String>> {
        let (mut ids, mut last) = (Vec::new(), None);
        loop {
            let mut page = self.page(last.as_ref(), PAGE).await?;
            ids.extend(page.iter().map(Letter::id));
            last = page.pop();
            if last.is_none() {
                return Ok(ids);
            }
        }
    }
}

/// The time in the id of a Redis entry, by which its stream is ordered.
fn parse_millis(id: &str) -> Option<u64> {
    id.split_once('-')?.0.parse().ok()
}
