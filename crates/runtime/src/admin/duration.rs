/// A duration as [`Status::problems`](super::Status::problems) and the dashboard write it: `45 s`, `6 min`, `3 days`.
///
/// An infinite one, such as an unknown lag, is `unknown`.
pub fn format_duration(seconds: f64) -> String {
    match seconds {
        f64::INFINITY => "unknown".to_owned(),
        ..=0.0 => "0 s".to_owned(),
        ..0.001 => format!("{:.0} µs", seconds * 1e6),
        ..0.01 => format!("{:.1} ms", seconds * 1000.0),
        ..1.0 => format!("{:.0} ms", seconds * 1000.0),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.0} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}
