use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use std::{fs, path::PathBuf};

/// What events carry.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Payloads {
    /// The 256 bytes that every contender gets.
    #[default]
    Small,
    /// Generated documents of at most this many bytes.
    Nested(usize),
    /// The lines of a JSON Lines file, in turn.
    File(PathBuf),
}

/// A large payload. A handler scans all of the document, and keeps only the id.
#[derive(Serialize, Deserialize)]
pub struct Document<B> {
    pub id: u64,
    pub body: B,
}

impl Payloads {
    /// The bodies to take turns with; none for small payloads.
    pub fn bodies(&self) -> Result<Vec<Box<RawValue>>> {
        match self {
            Self::Small => Ok(Vec::new()),
            &Self::Nested(bytes) => {
                let mut random = fastrand::Rng::with_seed(1);
                (0..(1 << 21) / bytes).map(|_| Ok(RawValue::from_string(order(&mut random, bytes))?)).collect()
            }
            Self::File(path) => {
                let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
                let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
                let parse = |(line, number): (&str, u64)| {
                    serde_json::from_str(line).with_context(|| format!("line {number} of --payloads is not JSON"))
                };
                let bodies = lines.map(parse).collect::<Result<Vec<_>>>()?;
                ensure!(!bodies.is_empty(), "the --payloads file is empty");
                Ok(bodies)
            }
        }
    }
}

/// An order with as many lines as fit. Names repeat and values vary, so it compresses about as real documents do.
fn order(random: &mut fastrand::Rng, bytes: usize) -> String {
    let mut text = format!(r#"{{"customer":{},"lines":[{}"#, build_party(random), line(random));
    loop {
        let line = format!(",{}", line(random));
        if text.len() + line.len() + 2 > bytes {
            return text + "]}";
        }
        text += &line;
    }
}

fn line(random: &mut fastrand::Rng) -> Value {
    json!({
        "sku": format!("{:016x}", random.u64(..)),
        "description": format!("{}\n\"{}\" – größe {}", words(random, 8), words(random, 2), random.u8(..)),
        "price": { "amount": f64::from(random.u16(..)) / 100.0, "currency": "EUR", "discount": null },
        "tags": [words(random, 1), words(random, 1)],
        "in_stock": random.bool(),
        "seller": build_party(random),
    })
}

fn build_party(random: &mut fastrand::Rng) -> Value {
    let id = random.u32(..);
    json!({
        "id": id,
        "name": words(random, 2),
        "url": format!("https://shop.example/accounts/{id}"),
        "address": { "street": words(random, 2), "postcode": random.u16(..).to_string() },
    })
}

fn words(random: &mut fastrand::Rng, count: usize) -> String {
    let word = |_| (0..random.usize(3..10)).map(|_| random.lowercase()).collect::<String>();
    (0..count).map(word).collect::<Vec<_>>().join(" ")
}
