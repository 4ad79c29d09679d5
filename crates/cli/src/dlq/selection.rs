//! The options that choose dead letters.

use crate::values::{self, Types};
use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use sendoff::{FailureFilter, SubscriberId};
use std::time::Duration;

#[derive(clap::Args)]
pub struct Selection {
    /// Only these dead letters
    #[arg(value_name = "ID")]
    pub ids: Vec<String>,
    /// Only those of this subscriber or relay
    #[arg(long, value_name = "NAME")]
    subscriber: Option<SubscriberId>,
    #[command(flatten)]
    types: Types,
    /// Only those whose event has this ordering key
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// Only those whose event has this tenant id
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    tenant: Option<String>,
    /// Only those with this cause, from `sendoff dlq errors`
    #[arg(long, value_name = "ID", value_parser = parse_cause)]
    pub cause: Option<String>,
    /// Only those whose error holds this text, in any case
    // An unset shell variable must not become a filter that matches everything.
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    error: Option<String>,
    /// Only those that last failed at least this long ago, such as 2h
    #[arg(long, value_name = "AGE", value_parser = values::duration)]
    older_than: Option<Duration>,
    /// Only those that last failed less than this long ago
    #[arg(long, value_name = "AGE", value_parser = values::duration)]
    newer_than: Option<Duration>,
}

fn parse_cause(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid.then(|| text.to_ascii_lowercase()).ok_or("a cause is 12 hexadecimal digits; see `sendoff dlq errors`")
}

impl Selection {
    /// Everything but the ids and the cause, whose form depends on where the dead letters are.
    pub fn filter(&self) -> Result<FailureFilter> {
        Ok(FailureFilter {
            subscriber: self.subscriber.clone(),
            types: self.types.filter()?,
            key: self.key.clone(),
            tenant_id: self.tenant.clone(),
            error_contains: self.error.clone(),
            older_than: self.older_than,
            newer_than: self.newer_than,
            ..FailureFilter::default()
        })
    }
}
