//! Line plots as inline SVG.

use super::format_count;
use maud::{Markup, html};
use sendoff_runtime::admin::format_duration;

const LEFT: f64 = 44.0;
const RIGHT: f64 = 516.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = 128.0;

pub(crate) struct Line {
    pub name: &'static str,
    pub class: &'static str,
    /// Ages in seconds, oldest first, each with its value; `None` is a gap.
    pub points: Vec<(f64, Option<f64>)>,
}

impl Line {
    fn format_latest(&self) -> String {
        match self.points.last().and_then(|point| point.1) {
            Some(value) if value < 10.0 && value.fract() != 0.0 => format!("{value:.1}"),
            Some(value) => format_count(value.round() as u64),
            None => "–".to_owned(),
        }
    }

    /// The outline of each unbroken run, and of the area below it.
    fn build_shapes(&self, oldest: f64, highest: f64) -> impl Iterator<Item = (String, String)> {
        let x = move |age: f64| RIGHT - (RIGHT - LEFT) * age / oldest;
        let y = move |value: f64| BOTTOM - (BOTTOM - TOP) * value / highest;
        self.points.split(|point| point.1.is_none()).filter_map(move |run| {
            let (first, last) = (x(run.first()?.0), x(run.last()?.0));
            let points = run.iter().filter_map(|&(age, value)| Some(format!("{:.1},{:.1}", x(age), y(value?))));
            let outline = points.collect::<Vec<_>>().join(" ");
            let area = format!("{first:.1},{BOTTOM} {outline} {last:.1},{BOTTOM}");
            Some((outline, area))
        })
    }
}

pub(crate) fn render_plot(title: &str, unit: &str, lines: &[Line]) -> Markup {
    let points = || lines.iter().flat_map(|line| &line.points);
    let oldest = points().map(|point| point.0).fold(0.0, f64::max);
    let highest = round_up(points().filter_map(|point| point.1).fold(0.0, f64::max));
    html! {
        figure.card {
            figcaption {
                h2 { (title) " " span.muted { (unit) } }
                @for line in lines { span.key.(line.class) { (line.name) " " b { (line.format_latest()) } } }
            }
            svg viewBox="0 0 520 148" role="img" aria-label={ (title) " over the last " (format_duration(oldest)) } {
                @for share in [0.0, 0.5, 1.0] {
                    @let y = BOTTOM - (BOTTOM - TOP) * share;
                    line x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
                    text x=(LEFT - 6.0) y=(y + 4.0) text-anchor="end" { (format_axis_label(highest * share)) }
                }
                @if oldest > 0.0 {
                    text x=(LEFT) y="145" { (format_duration(oldest)) " ago" }
                    text x=(RIGHT) y="145" text-anchor="end" { "now" }
                    @for line in lines {
                        @for (outline, area) in line.build_shapes(oldest, highest) {
                            g.(line.class) { polygon points=(area) {} polyline points=(outline) {} }
                        }
                    }
                } @else {
                    text x="280" y="44" text-anchor="middle" { "Collecting the first samples…" }
                }
            }
        }
    }
}

/// The top of an axis: a round number whose half is whole.
fn round_up(value: f64) -> f64 {
    let unit = 10f64.powf(value.max(2.0).log10().floor());
    (value.max(2.0) / unit / 2.0).ceil() * 2.0 * unit
}

fn format_axis_label(value: f64) -> String {
    match value {
        1e6.. => format!("{}M", value / 1e6),
        1e3.. => format!("{}k", value / 1e3),
        _ => value.to_string(),
    }
}
