use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The payload: about 256 bytes as JSON, most of them random.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    /// Counted from 0 in each run.
    pub id: u64,
    kind: String,
    total: u64,
    note: String,
}

impl Event {
    /// The event type, for systems that ask for one.
    pub const TYPE: &str = "order.placed";

    /// The same payload for the same `id`, in every process.
    pub fn new(id: u64) -> Self {
        let mut state = id.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
        let mut note = vec![0; 192];
        for digits in note.as_chunks_mut::<16>().0 {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            for (place, digit) in digits.iter_mut().enumerate() {
                *digit = b"0123456789abcdef"[(state >> (4 * place)) as usize & 15];
            }
        }
        Self { id, kind: Self::TYPE.into(), total: 1999, note: String::from_utf8(note).expect("digits are ASCII") }
    }
}

/// The events with these ids.
pub fn events(ids: Range<u64>) -> Vec<Event> {
    ids.map(Event::new).collect()
}
