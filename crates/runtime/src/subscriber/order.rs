/// Which events wait for which. On a bus, a dead letter never holds back other events.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    /// Events with one key run in order. A failing or dead event holds back its own key, and no other.
    #[default]
    PerKey,
    /// As `PerKey`, but a key moves on past its dead letters.
    SkipDead,
    /// No event waits for another.
    Unordered,
    /// One event at a time, in the order of the log. A failing or dead event halts the subscriber.
    Sequential,
}
