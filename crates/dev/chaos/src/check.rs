//! The checker. It reads the application's own tables and the journal, and uses none of sendoff's code or tables.
//!
//! The truth is the table `change` at the end of the run. A change that a rewind destroyed may have reached a plain
//! handler, but has no transactional effect. Every other change is checked as if there had been no rewind.

use crate::{
    journal,
    sql::{Database, ENTITIES, IMPORT_ENTITIES},
};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
};

/// These note their effects in the journal, under their names.
pub const AT_LEAST_ONCE: [&str; 3] = ["plain", "batch", "limited"];
/// These write their effects to the table `effect`, under their indexes in this list.
pub const EXACTLY_ONCE: [&str; 4] = ["transactional", "transactional-batch", "sequential", FOLLOW_UP];
pub const FOLLOW_UP: &str = "follow-up";
/// Only these get imports, whose events are large.
pub const IMPORTERS: [&str; 2] = ["limited", "transactional"];

/// The entity and version of each committed change, by its id.
type Changes = HashMap<i64, (i64, i64)>;

/// What went wrong, by kind.
#[derive(Default)]
pub struct Violations(BTreeMap<&'static str, Vec<String>>);

impl Violations {
    pub fn add(&mut self, kind: &'static str, detail: String) {
        self.0.entry(kind).or_default().push(detail);
    }

    /// A run in which `what` never happened proves nothing about it.
    pub fn require_some(&mut self, count: usize, what: &str) {
        println!("  {what}: {count}");
        if count == 0 {
            self.add("vacuous", format!("no {what}"));
        }
    }

    pub fn count(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    #[cfg(test)]
    pub fn list_kinds(&self) -> Vec<&'static str> {
        self.0.keys().copied().collect()
    }

    pub fn print(&self) {
        println!("  violations: {}", self.count());
        for (kind, details) in &self.0 {
            println!("    {kind}: {}", details.len());
            details.iter().take(5).for_each(|detail| println!("      {detail}"));
        }
    }
}

/// Prints the run's counts, and adds what is wrong to `violations`.
///
/// `destroyed` has the ids of the changes that the database held before a restore and not after it.
pub async fn check(
    database: &Database,
    directory: &Path,
    destroyed: &HashSet<i64>,
    violations: &mut Violations,
) -> anyhow::Result<()> {
    let mut tables = database.begin().await?;
    let changes = tables.query("select id, entity, version from change".to_owned()).await?;
    let changes: Changes = changes.iter().map(|row| (row[0], (row[1], row[2]))).collect();
    let notes = journal::read(directory)?;
    let noted = |word: &str| notes.get(word).map_or(&[][..], Vec::as_slice);

    violations.require_some(changes.len(), "events committed");
    violations.require_some(noted(journal::ROLLED_BACK).len(), "events rolled back");
    violations.require_some(noted(journal::HELD_OPEN).len(), "transactions held open");
    violations.require_some(noted(journal::FAILED).len(), "handler failures");
    violations.require_some(noted(journal::PAUSED).len(), "tenant pauses");
    println!("  events spilled to rows: {}", noted(journal::SPILLED).len());
    let was_committed = |id: &i64| changes.contains_key(id) || destroyed.contains(id);
    for id in noted(journal::COMMITTED).iter().filter(|id| !was_committed(id)) {
        violations.add("commit undone", format!("change {id}"));
    }
    for id in noted(journal::ROLLED_BACK).iter().filter(|id| was_committed(id)) {
        violations.add("rollback ignored", format!("change {id}"));
    }
    for id in destroyed.iter().filter(|id| changes.contains_key(id)) {
        violations.add("destroyed change exists", format!("change {id}"));
    }

    let mut compare = |subscriber: &str, effects: &[i64], may_repeat| {
        let mut expected = changes.clone();
        expected.retain(|_, &mut (entity, _)| is_subscribed(subscriber, entity));
        let repeats = compare(&expected, destroyed, subscriber, effects, may_repeat, violations);
        println!("  {subscriber}: {} effects, {repeats} duplicates", effects.len());
    };
    for subscriber in AT_LEAST_ONCE {
        compare(subscriber, noted(subscriber), true);
    }
    for (number, subscriber) in EXACTLY_ONCE.iter().enumerate() {
        let effects = tables.query(format!("select change from effect where subscriber = {number} order by turn"));
        compare(subscriber, &effects.await?.concat(), false);
    }
    Ok(())
}

fn is_subscribed(subscriber: &str, entity: i64) -> bool {
    if IMPORT_ENTITIES.contains(&entity) {
        IMPORTERS.contains(&subscriber)
    } else {
        subscriber != FOLLOW_UP || entity <= ENTITIES
    }
}

/// Judges one subscriber's effects, in the order that they happened. Returns how many were repeats.
fn compare(
    changes: &Changes,
    destroyed: &HashSet<i64>,
    subscriber: &str,
    effects: &[i64],
    may_repeat: bool,
    found: &mut Violations,
) -> usize {
    let describe = |(entity, version)| format!("{subscriber}: entity {entity}, version {version}");
    let (mut seen, mut newest, mut repeats) = (HashSet::new(), HashMap::new(), 0);
    for id in effects {
        let Some(&(entity, version)) = changes.get(id) else {
            if !destroyed.contains(id) {
                found.add("never committed", format!("{subscriber}: change {id}"));
            } else if !may_repeat {
                found.add("effect without event", format!("{subscriber}: change {id}"));
            }
            continue;
        };
        let newest = newest.entry(entity).or_insert(version);
        if !seen.insert(id) {
            repeats += 1;
            if !may_repeat {
                found.add("applied twice", describe((entity, version)));
            }
        } else if version < *newest {
            found.add("out of order", format!("{} after version {newest}", describe((entity, version))));
        }
        *newest = version.max(*newest);
    }
    for (_, &change) in changes.iter().filter(|(id, _)| !seen.contains(id)) {
        found.add("lost", describe(change));
    }
    repeats
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Changes 11 and 12 are the versions of one entity, and 21 is another's. A rewind destroyed 99.
    fn kinds(effects: &[i64], may_repeat: bool) -> Vec<&'static str> {
        let mut found = Violations::default();
        let changes = Changes::from([(11, (1, 1)), (12, (1, 2)), (21, (2, 1))]);
        compare(&changes, &HashSet::from([99]), "s", effects, may_repeat, &mut found);
        found.list_kinds()
    }

    #[test]
    fn keys_may_interleave_and_plain_effects_may_repeat() {
        assert!(kinds(&[11, 21, 12], false).is_empty());
        assert!(kinds(&[11, 12, 11, 21, 12], true).is_empty());
    }

    #[test]
    fn a_destroyed_change_may_reach_only_a_plain_handler() {
        assert!(kinds(&[11, 99, 11, 12, 21], true).is_empty());
        assert_eq!(kinds(&[11, 99, 12, 21], false), ["effect without event"]);
    }

    #[test]
    fn a_destroyed_change_excuses_no_other_violation() {
        assert_eq!(kinds(&[11, 99, 21], true), ["lost"]);
        assert_eq!(kinds(&[12, 99, 11, 12, 21], true), ["out of order"]);
    }

    #[test]
    fn each_broken_promise_is_named() {
        assert_eq!(kinds(&[11, 21], true), ["lost"]);
        assert_eq!(kinds(&[11, 12, 13, 21], true), ["never committed"]);
        assert_eq!(kinds(&[12, 11, 12, 21], true), ["out of order"]);
        assert_eq!(kinds(&[11, 12, 11, 21], false), ["applied twice"]);
    }
}
