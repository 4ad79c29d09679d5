//! `sendoff dlq errors`.

use crate::output::{self, Table, stderr, text};
use anyhow::Result;
use sendoff::admin::{AffectedValues, ErrorGroup};

pub fn print_groups(groups: &[ErrorGroup], is_json: bool) -> Result<()> {
    if is_json {
        return output::json_lines(groups);
    }
    let Some(largest) = groups.first() else {
        stderr::note("nothing matches");
        return Ok(());
    };
    let mut table = Table::new(["CAUSE", "SUBSCRIBER", "COUNT", "KEYS", "TENANTS", "FIRST", "LAST", "ERROR"]);
    table.print(groups.iter().map(|group| {
        [
            group.cause.clone(),
            group.subscriber.clone(),
            group.count.to_string(),
            describe_values(&group.keys),
            describe_values(&group.tenants),
            text::or_dash(group.first_failed_at.map(text::time)),
            text::or_dash(group.last_failed_at.map(text::time)),
            text::truncate_chars(&group.excerpt, 100),
        ]
    }))?;
    stderr::note(&format!(
        "`dlq list`, `replay` and `resolve` take a group as --subscriber NAME --cause {}",
        largest.cause
    ));
    Ok(())
}

fn describe_values(values: &AffectedValues) -> String {
    match &values.examples[..] {
        [only] => format!("1 ({})", text::truncate_chars(only, 24)),
        _ => values.count.to_string(),
    }
}
