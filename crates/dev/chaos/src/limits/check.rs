//! Checks the recorded calls against the limits. Only two faults suspend them, and only in part:
//!
//! - A process that was frozen for longer than its lease has lost its permits, but continues the calls that it had
//!   admitted. Those do not count from the freeze on.
//! - A restore discards the record of the permits and slots that workers hold, so they are granted a second time. Each
//!   limit is doubled until the first grants have expired.

use super::{
    Limit, SUBSCRIBER_LIMIT, TENANT_LIMIT, WORKER_CONCURRENCY,
    call_journal::{Record, RecordKind, read_records},
};
use crate::{check::Violations, schedule::LEASE};
use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
    path::Path,
};

/// How long after a restore an earlier grant can be in use: its lease, and then the longest call.
const RESTORE_EFFECT_MICROS: i64 = LEASE.as_micros() as i64 + 250_000;

struct Call {
    process_id: i64,
    tenant: i64,
    /// The time in which it certainly needed a permit.
    span: Range<i64>,
}

/// What one process has recorded so far.
#[derive(Default)]
struct ProcessState {
    /// Indexes into `History::calls`, by call id.
    running_calls: HashMap<i64, usize>,
    /// How many of its next starts may have been admitted before a freeze.
    exempt_start_count: usize,
}

struct History {
    /// Ordered by their start.
    calls: Vec<Call>,
    restores: Vec<Range<i64>>,
}

impl History {
    /// A call that was killed or frozen ends with the last record that its process wrote before that.
    fn from_records(records: &[Record]) -> Self {
        let mut history = Self { calls: Vec::new(), restores: Vec::new() };
        let mut processes = HashMap::<i64, ProcessState>::new();
        for &Record { kind, time, process_id, call_id, tenant } in records {
            let process = processes.entry(process_id).or_default();
            if matches!(kind, RecordKind::Start | RecordKind::End) {
                process.running_calls.values().for_each(|&index| history.calls[index].span.end = time);
            }
            match kind {
                RecordKind::Start if process.exempt_start_count > 0 => process.exempt_start_count -= 1,
                RecordKind::Start => {
                    process.running_calls.insert(call_id, history.calls.len());
                    history.calls.push(Call { process_id, tenant, span: time..time });
                }
                RecordKind::End => drop(process.running_calls.remove(&call_id)),
                RecordKind::Thaw => {
                    process.exempt_start_count = WORKER_CONCURRENCY.saturating_sub(process.running_calls.len());
                    process.running_calls.clear();
                }
                RecordKind::RestoreStart => history.restores.push(time..i64::MAX),
                RecordKind::RestoreEnd => {
                    if let Some(restore) = history.restores.last_mut() {
                        restore.end = time + RESTORE_EFFECT_MICROS;
                    }
                }
            }
        }
        history
    }

    /// How many times each limit may have been granted at `time`.
    fn count_grants(&self, time: i64) -> usize {
        1 + self.restores.iter().filter(|restore| restore.contains(&time)).count()
    }

    /// Returns the most calls that ran at once, apart from restores.
    fn check_concurrency(&self, scope: &str, calls: &[&Call], limit: &Limit, violations: &mut Violations) -> usize {
        let (mut running_calls, mut max_count) = (Vec::<&Call>::new(), 0);
        for &call in calls {
            let time = call.span.start;
            running_calls.retain(|running| running.span.end > time);
            running_calls.push(call);
            let (call_count, grant_count) = (running_calls.len(), self.count_grants(time));
            if grant_count == 1 {
                max_count = call_count.max(max_count);
            }
            if call_count > limit.max_call_count * grant_count {
                let process_ids: Vec<_> = running_calls.iter().map(|call| call.process_id).collect();
                let detail = format!("{scope}: {call_count} calls at {time} µs, in the processes {process_ids:?}");
                violations.add("concurrency limit exceeded", detail);
            }
        }
        max_count
    }

    /// Returns the most starts that any period had beyond its share.
    fn check_rate(&self, scope: &str, calls: &[&Call], limit: &Limit, violations: &mut Violations) -> f64 {
        let rate = f64::from(limit.starts_per_second);
        let documented_burst = f64::max(2.0, rate / 10.0);
        // A handler records its start after the engine has admitted it. However late that is, no more calls than the
        // concurrency limit are between the two at any time.
        let allowed_burst = documented_burst + limit.max_call_count as f64;
        let (mut burst, mut max_burst, mut previous_time) = (0.0, 0.0, 0);
        for time in calls.iter().map(|call| call.span.start) {
            let share = (time - previous_time) as f64 / 1e6 * rate;
            burst = f64::max(burst - share, 0.0) + 1.0 / self.count_grants(time) as f64;
            max_burst = burst.max(max_burst);
            previous_time = time;
            if burst > allowed_burst {
                let detail = format!("{scope}: {burst:.1} starts beyond {rate}/s in a period that ends at {time} µs");
                violations.add("rate limit exceeded", detail);
            }
        }
        max_burst
    }

    fn check_scope(&self, scope: &str, calls: &[&Call], limit: &Limit, violations: &mut Violations) {
        let max_count = self.check_concurrency(scope, calls, limit, violations);
        let max_burst = self.check_rate(scope, calls, limit, violations);
        println!("    {scope}: {} calls, at most {max_count} at once, largest burst {max_burst:.1}", calls.len());
    }

    fn check_scopes(&self, violations: &mut Violations) {
        violations.require_some(self.calls.len(), "calls under limits");
        self.check_scope("all tenants", &Vec::from_iter(&self.calls), &SUBSCRIBER_LIMIT, violations);
        for tenant in BTreeSet::from_iter(self.calls.iter().map(|call| call.tenant)) {
            let calls: Vec<_> = self.calls.iter().filter(|call| call.tenant == tenant).collect();
            self.check_scope(&format!("tenant {tenant}"), &calls, &TENANT_LIMIT, violations);
        }
    }
}

/// Prints how near each limit came to being exceeded, and adds what exceeded one to `violations`.
pub fn check_limits(directory: &Path, violations: &mut Violations) -> anyhow::Result<()> {
    History::from_records(&read_records(directory)?).check_scopes(violations);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{RecordKind::*, *};

    const CONCURRENCY: [&str; 1] = ["concurrency limit exceeded"];
    const RATE: [&str; 1] = ["rate limit exceeded"];

    fn create_record(kind: RecordKind, millis: i64, process_id: i64) -> Record {
        Record { kind, time: millis * 1000, process_id, call_id: 0, tenant: 1 }
    }

    /// `count` calls of one tenant that all run during `millis`.
    fn create_calls(process_id: i64, count: i64, millis: Range<i64>) -> Vec<Record> {
        let create_call = |index| {
            [(Start, millis.start), (End, millis.end)]
                .map(|(kind, at)| Record { call_id: millis.start * 100 + index, ..create_record(kind, at, process_id) })
        };
        (0..count).flat_map(create_call).collect()
    }

    fn create_sequence(count: i64, first_millis: i64, interval_millis: i64) -> Vec<Record> {
        let starts = (0..count).map(|index| first_millis + index * interval_millis);
        starts.flat_map(|start| create_calls(1, 1, start..start + 1)).collect()
    }

    fn list_violations(parts: &[Vec<Record>]) -> Vec<&'static str> {
        let mut records = parts.concat();
        records.sort_by_key(|record| record.time);
        let mut violations = Violations::default();
        History::from_records(&records).check_scopes(&mut violations);
        violations.list_kinds()
    }

    #[test]
    fn concurrency_is_summed_over_processes_and_tenants() {
        assert!(list_violations(&[create_calls(1, 2, 0..10), create_calls(2, 2, 10..20)]).is_empty());
        assert_eq!(list_violations(&[create_calls(1, 2, 0..10), create_calls(2, 1, 9..20)]), CONCURRENCY);
        let create_tenant_calls =
            |tenant| create_calls(tenant, 2, 0..10).into_iter().map(|record| Record { tenant, ..record }).collect();
        assert!(list_violations(&[1, 2].map(create_tenant_calls)).is_empty());
        assert_eq!(list_violations(&[1, 2, 3].map(create_tenant_calls)), CONCURRENCY);
    }

    #[test]
    fn idle_time_does_not_offset_a_later_burst() {
        assert!(list_violations(&[create_sequence(200, 0, 25)]).is_empty());
        assert_eq!(list_violations(&[create_sequence(200, 0, 24)]), RATE);
        assert_eq!(list_violations(&[create_sequence(1, 0, 1), create_sequence(8, 60_000, 2)]), RATE);
    }

    #[test]
    fn killed_call_ends_with_its_process() {
        assert!(list_violations(&[vec![create_record(Start, 0, 1)], create_calls(2, 2, 10..20)]).is_empty());
    }

    #[test]
    fn freeze_exempts_only_the_calls_that_its_process_had_admitted() {
        let frozen =
            [create_calls(1, 2, 0..2010), create_calls(1, 2, 2001..2010), create_calls(2, 2, 1500..2500)].concat();
        let thaw = |process_id| vec![create_record(Thaw, 2000, process_id)];
        assert!(list_violations(&[frozen.clone(), thaw(1)]).is_empty());
        assert_eq!(list_violations(&[frozen.clone(), thaw(3)]), CONCURRENCY);
        assert_eq!(list_violations(&[frozen, thaw(1), create_calls(1, 1, 2100..2200)]), CONCURRENCY);
    }

    #[test]
    fn restore_doubles_the_limits_until_earlier_grants_expire() {
        let restore = vec![create_record(RestoreStart, 0, 9), create_record(RestoreEnd, 100, 9)];
        assert!(list_violations(&[restore.clone(), create_calls(1, 4, 200..300)]).is_empty());
        assert!(list_violations(&[restore.clone(), create_sequence(80, 200, 13)]).is_empty());
        assert_eq!(list_violations(&[restore.clone(), create_calls(1, 5, 200..300)]), CONCURRENCY);
        assert_eq!(list_violations(&[restore, create_calls(1, 3, 2000..2100)]), CONCURRENCY);
    }
}
