use crate::{InvalidInput, limits};
use serde::Serialize;
use std::fmt;

/// A set of event types: exact names, prefixes such as `order.*`, or `*` for all.
///
/// `order.*` matches `order.created` and `order.line.added`, but not `order` or `orders.created`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct TypeFilter(Vec<String>);

impl TypeFilter {
    /// Every event type.
    pub fn all() -> Self {
        Self(vec!["*".to_owned()])
    }

    /// The types that match any of `patterns`, of which there must be at least one.
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, InvalidInput> {
        let patterns: Vec<String> = patterns.into_iter().map(|pattern| pattern.as_ref().to_owned()).collect();
        if patterns.is_empty() {
            return Err(InvalidInput::Malformed { field: "event types", rule: "name at least one type, or `*`" });
        }
        for pattern in patterns.iter().filter(|&pattern| pattern != "*") {
            let name = pattern.trim_suffix(".*");
            limits::check_event_type("a type pattern, apart from a final `.*`,", name)?;
        }
        Ok(Self::without_overlap(patterns))
    }

    /// Equal sets get equal patterns, so that `==` compares sets.
    fn without_overlap(mut patterns: Vec<String>) -> Self {
        patterns.sort();
        patterns.dedup();
        let covered = |pattern: &String| patterns.iter().any(|other| other != pattern && matches(other, pattern));
        Self(patterns.iter().filter(|pattern| !covered(pattern)).cloned().collect())
    }

    /// The patterns, sorted. A pattern that ends in `*` matches whatever starts with the rest of it.
    pub fn patterns(&self) -> &[String] {
        &self.0
    }

    /// Whether the set holds every type.
    pub fn is_all(&self) -> bool {
        self.0 == ["*"]
    }

    /// Whether the set holds `event_type`.
    #[inline]
    pub fn matches(&self, event_type: &str) -> bool {
        self.0.iter().any(|pattern| matches(pattern, event_type))
    }

    /// Whether the set holds every type of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|pattern| self.matches(pattern))
    }

    /// The types in either set.
    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        Self::without_overlap([&self.0[..], &other.0].concat())
    }
}

#[inline]
fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or_else(|| pattern == name, |prefix| name.starts_with(prefix))
}

impl fmt::Display for TypeFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.join(", "))
    }
}
