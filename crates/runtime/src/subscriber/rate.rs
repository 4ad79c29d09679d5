use crate::Error;
use std::{fmt, str::FromStr, time::Duration};

const MAX_PERIOD: Duration = Duration::from_hours(24 * 366);
const UNITS: [(&str, u64); 6] =
    [("ms", 1), ("s", 1000), ("m", 60_000), ("min", 60_000), ("h", 3_600_000), ("d", 86_400_000)];

/// A number of events in a period, for a [rate limit](crate::Subscriber::rate_limit). Their starts are evenly spaced.
///
/// It parses from text such as `20/s`, `100/min`, `5/h` or `10/30s`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    event_count: u32,
    period: Duration,
}

impl Rate {
    /// `event_count` events in each `period`. If either is zero, the worker's start fails.
    pub const fn new(event_count: u32, period: Duration) -> Self {
        Self { event_count, period }
    }

    /// `event_count` events a second.
    pub const fn per_second(event_count: u32) -> Self {
        Self::new(event_count, Duration::from_secs(1))
    }

    /// `event_count` events a minute.
    pub const fn per_minute(event_count: u32) -> Self {
        Self::new(event_count, Duration::from_mins(1))
    }

    pub(crate) fn validate(self) -> Result<Self, Error> {
        if self.event_count == 0 || self.period.is_zero() || self.period > MAX_PERIOD {
            let problem = format!("the rate {self} needs a count above 0, and a period above 0 and up to a year");
            return Err(Error::Misconfigured(problem));
        }
        Ok(self)
    }

    /// The time between two starts, rounded up. The rate must be valid.
    pub(crate) fn get_interval(self) -> Duration {
        Duration::from_nanos(self.period.as_nanos().div_ceil(self.event_count.into()) as u64)
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let create_error = || {
            Error::Misconfigured(format!("{text:?} is not a rate; write COUNT/PERIOD, such as 20/s, 100/min or 10/30s"))
        };
        parse_rate(text).ok_or_else(create_error)?.validate()
    }
}

fn parse_rate(text: &str) -> Option<Rate> {
    let (event_count, period) = text.split_once('/')?;
    let period = period.trim();
    let (multiple, unit) = period.split_at(period.find(|character: char| !character.is_ascii_digit())?);
    let (_, unit_millis) = UNITS.into_iter().find(|&(name, _)| name == unit.trim_start())?;
    let multiple: u64 = if multiple.is_empty() { 1 } else { multiple.parse().ok()? };
    Some(Rate::new(event_count.trim().parse().ok()?, Duration::from_millis(multiple.checked_mul(unit_millis)?)))
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:?}", self.event_count, self.period)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_rates_parse() {
        let cases = [("20/s", 20, 1000), (" 100 / min ", 100, 60_000), ("10/30s", 10, 30_000), ("1/250 ms", 1, 250)];
        for (text, event_count, millis) in cases {
            assert_eq!(text.parse::<Rate>().unwrap(), Rate::new(event_count, Duration::from_millis(millis)));
        }
    }

    #[test]
    fn zero_or_malformed_rates_are_refused() {
        for text in ["", "20", "20/", "/s", "0/s", "1/0s", "-1/s", "1.5/s", "20/sec", "20/1", "1/400d", "4294967296/s"]
        {
            assert!(text.parse::<Rate>().is_err(), "{text:?} was accepted");
        }
    }
}
