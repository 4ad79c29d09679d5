//! Parsers for the values of options.

use sendoff::{InvalidInput, TypeFilter};
use std::time::Duration;

const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= CENTURY => Ok(duration),
        Ok(_) => Err("the most is 100 years".to_owned()),
        Err(_) => Err("write a number with a unit, such as 10ms, 30s, 5m, 2h or 7d".to_owned()),
    }
}

pub fn nonzero_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|duration| !duration.is_zero()).ok_or_else(|| "it must be more than 0".to_owned())
}

#[derive(clap::Args)]
pub struct Types {
    /// Only events of this type: a name, a prefix such as 'order.*', or '*'. May be repeated
    #[arg(long = "type", value_name = "PATTERN")]
    patterns: Vec<String>,
}

impl Types {
    /// `None` if no pattern was given.
    pub fn filter(&self) -> Result<Option<TypeFilter>, InvalidInput> {
        (!self.patterns.is_empty()).then(|| TypeFilter::new(&self.patterns)).transpose()
    }
}
