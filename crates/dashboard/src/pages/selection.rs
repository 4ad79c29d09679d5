//! The dead letters that a form was rendered for, as they travel in its hidden fields.
//!
//! A restore reopens dead letters and gives used ids to new ones, so a form cannot rely on its search or on ids alone.

use crate::view::{PageError, run_with_timeout};
use maud::{Markup, Render, html};
use sendoff_core::{Anchor, FailureFilter, FailureId, FailureState, OffsetDateTime, Position, to_unix_micros};
use sendoff_runtime::{Error, Sendoff};
use serde::Deserialize;
use std::{ops::Range, time::Duration};

pub(super) const MAX_IDS: usize = 1_000_000;
/// Keeps a form below the 1 MB that proxies commonly allow.
const MAX_RANGES: usize = 50_000;
const BATCH_SIZE: usize = 2000;

/// What an operator does with the selected dead letters.
pub(super) enum DeadLetterAction {
    Replay,
    Resolve { by: String },
}

/// What became of the rows in a form.
pub(super) struct ActionCounts {
    pub selected_count: u64,
    pub changed_count: u64,
    /// Those that another request had discarded.
    pub discarded_count: u64,
}

#[derive(Deserialize)]
pub(super) struct Selection {
    /// When the rows were listed, in microseconds since 1970. A row that failed later is not the one that was shown.
    seen: u64,
    /// With `history_id`, the anchor of the log.
    position: Position,
    history_id: i64,
    /// Ranges of ids, each as its distance from the previous one and its length: `3.2.4.1` is 3, 4 and 9.
    ids: String,
}

impl Selection {
    /// The first of the ascending `ids` that fit in a form, and their number. `seen` is from before they were listed.
    pub async fn load(sendoff: &Sendoff, ids: &[FailureId], seen: u64) -> Result<(Self, usize), PageError> {
        let Anchor { position, history_id } = sendoff.admin().renew_anchor(Anchor::default()).await?;
        let (mut encoded, mut end, mut id_count) = (Vec::new(), 0, 0);
        for run in ids[..ids.len().min(MAX_IDS)].chunk_by(|a, b| a + 1 == *b).take(MAX_RANGES) {
            encoded.push(format!("{}.{}", run[0] - end, run.len()));
            end = run[0] + run.len() as FailureId;
            id_count += run.len();
        }
        Ok((Self { seen, position, history_id, ids: encoded.join(".") }, id_count))
    }

    /// Applies `action` to those of the rows that are still dead, match `filter` and have not failed again.
    pub async fn apply_action(
        &self,
        sendoff: &Sendoff,
        filter: &FailureFilter,
        action: &DeadLetterAction,
    ) -> Result<ActionCounts, PageError> {
        let create_error = || PageError::Input("the form's `ids` field is invalid; reload the page".into());
        let ids: Vec<_> = decode_ranges(&self.ids).ok_or_else(create_error)?.into_iter().flatten().collect();
        let mut counts = ActionCounts { selected_count: ids.len() as u64, changed_count: 0, discarded_count: 0 };
        for batch in ids.chunks(BATCH_SIZE) {
            let filter = FailureFilter { ids: Some(batch.to_vec()), ..filter.clone() };
            let changed_count = run_with_timeout(self.apply_to_batch(sendoff, &filter, action)).await?;
            counts.changed_count += changed_count;
            if changed_count < batch.len() as u64 {
                let states = vec![FailureState::Resolved];
                let discarded = FailureFilter { states, is_delivered: Some(false), ..filter };
                let own_count = if matches!(action, DeadLetterAction::Replay) { 0 } else { changed_count };
                counts.discarded_count +=
                    run_with_timeout(sendoff.dlq().count(&discarded)).await?.saturating_sub(own_count);
            }
        }
        Ok(counts)
    }

    async fn apply_to_batch(
        &self,
        sendoff: &Sendoff,
        filter: &FailureFilter,
        action: &DeadLetterAction,
    ) -> Result<u64, Error> {
        sendoff.admin().renew_anchor(Anchor { position: self.position, history_id: self.history_id }).await?;
        let older_than = Some(Duration::from_micros(get_unix_micros().saturating_sub(self.seen)));
        let filter = FailureFilter { states: vec![FailureState::Dead], older_than, ..filter.clone() };
        match action {
            DeadLetterAction::Replay => sendoff.dlq().replay(&filter).await,
            DeadLetterAction::Resolve { by } => sendoff.dlq().resolve(&filter, by).await,
        }
    }
}

impl Render for Selection {
    fn render(&self) -> Markup {
        html! {
            input type="hidden" name="seen" value=(self.seen);
            input type="hidden" name="position" value=(self.position);
            input type="hidden" name="history_id" value=(self.history_id);
            input type="hidden" name="ids" value=(self.ids);
        }
    }
}

/// `None` if `text` is malformed, or names more than [`MAX_IDS`] ids.
fn decode_ranges(text: &str) -> Option<Vec<Range<FailureId>>> {
    let mut numbers = text.split_terminator('.').map(|number| number.parse::<FailureId>().ok().filter(|&n| n >= 0));
    let (mut ranges, mut end, mut remaining_count) = (Vec::new(), 0, MAX_IDS);
    while let Some(distance) = numbers.next() {
        let start = distance?.checked_add(end)?;
        let length = numbers.next()??;
        remaining_count = remaining_count.checked_sub(length.try_into().ok()?)?;
        end = start.checked_add(length)?;
        ranges.push(start..end);
    }
    Some(ranges)
}

pub(super) fn get_unix_micros() -> u64 {
    to_unix_micros(OffsetDateTime::now_utc()).try_into().unwrap_or(0)
}
