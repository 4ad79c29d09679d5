//! From runs to medians, ratios and comparisons with targets.

use sendoff_bench_harness::{Figures, percentile};
use serde::Serialize;

/// One contender's turn in one round.
#[derive(Serialize)]
pub struct Run {
    pub workload: String,
    pub contender: &'static str,
    pub is_peer: bool,
    pub round: u32,
    pub figures: Figures,
    pub error: Option<String>,
}

/// A line of the table, before it is measured.
pub struct Row {
    pub title: String,
    pub entrant: &'static str,
    pub figure: &'static str,
    pub against: Against,
    pub target: Option<Target>,
}

#[derive(Clone, Copy)]
pub enum Against {
    Nothing,
    BestPeer,
    /// The same figure of another contender.
    Entrant(&'static str),
    /// Another figure of the same contender.
    Figure(&'static str),
    /// Another contender, and another figure of it.
    EntrantFigure(&'static str, &'static str),
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// A line of the table.
#[derive(Serialize)]
pub struct Comparison<'a> {
    pub title: &'a str,
    pub figure: &'static str,
    pub sendoff: Option<f64>,
    /// The target is for the ratio, and not for the figure.
    pub compared: bool,
    pub rival: Option<(&'static str, f64)>,
    pub ratio: Option<f64>,
    pub target: Option<Target>,
    /// `None` without a target, or without the runs to judge it by.
    pub met: Option<bool>,
}

impl Row {
    /// Judges the row by the `runs` of its workload.
    pub fn compare(&self, runs: &[&Run]) -> Comparison<'_> {
        let named = |name, contender, figure| Some((name, median(runs, contender, figure)?));
        let rival = match self.against {
            Against::Nothing => None,
            Against::Entrant(other) => named(other, other, self.figure),
            Against::Figure(other) => named(other, self.entrant, other),
            Against::EntrantFigure(other, figure) => named(other, other, figure),
            Against::BestPeer => {
                let sign = if matches!(self.target, Some(Target::AtMost(_))) { -1.0 } else { 1.0 };
                let peers = runs.iter().filter(|run| run.is_peer);
                // The peer that failed might have been the best.
                let peers: Option<Vec<_>> = peers.map(|run| named(run.contender, run.contender, self.figure)).collect();
                peers.into_iter().flatten().max_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)))
            }
        };
        let sendoff = median(runs, self.entrant, self.figure);
        let ratio = sendoff.zip(rival).map(|(ours, (_, theirs))| ours / theirs);
        let compared = !matches!(self.against, Against::Nothing);
        let met = self.target.zip(if compared { ratio } else { sendoff }).map(|(target, value)| match target {
            Target::AtLeast(least) => value >= least,
            Target::AtMost(most) => value <= most,
        });
        Comparison {
            title: &self.title,
            figure: self.figure,
            sendoff,
            compared,
            rival,
            ratio,
            target: self.target,
            met,
        }
    }
}

/// `None` if any of the contender's runs failed: one lost event voids them all.
fn median(runs: &[&Run], contender: &str, figure: &str) -> Option<f64> {
    let own = runs.iter().filter(|run| run.contender == contender);
    let values: Vec<f64> = own.map(|run| run.figures.get(figure).copied()).collect::<Option<_>>()?;
    (!values.is_empty()).then(|| percentile(&values, 50))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rival, ratio and whether the target is met, given each contender's figure in each round; `None` is a failed run.
    fn compare(
        target: Target,
        runs: &[(&'static str, Option<f64>)],
    ) -> (Option<&'static str>, Option<f64>, Option<bool>) {
        let run = |&(contender, value): &(&'static str, Option<f64>)| Run {
            workload: String::new(),
            contender,
            is_peer: contender != "us",
            round: 1,
            figures: value.map(|value| ("x".to_owned(), value)).into_iter().collect(),
            error: None,
        };
        let runs: Vec<_> = runs.iter().map(run).collect();
        let row =
            Row { title: String::new(), entrant: "us", figure: "x", against: Against::BestPeer, target: Some(target) };
        let comparison = row.compare(&runs.iter().collect::<Vec<_>>());
        (comparison.rival.map(|(name, _)| name), comparison.ratio, comparison.met)
    }

    #[test]
    fn compares_the_median_with_the_best_peers() {
        let ours = [900.0, 10.0, 30.0].map(|value| ("us", Some(value)));
        let runs = [&ours[..], &[("a", Some(8.0)), ("a", Some(12.0)), ("b", Some(5.0))]].concat();
        assert_eq!(compare(Target::AtLeast(3.0), &runs), (Some("a"), Some(3.0), Some(true)));
        assert_eq!(compare(Target::AtLeast(3.1), &runs), (Some("a"), Some(3.0), Some(false)));
        assert_eq!(compare(Target::AtMost(5.0), &runs), (Some("b"), Some(6.0), Some(false)));
    }

    #[test]
    fn a_failed_or_missing_run_meets_no_target() {
        let (ours, peer) = (("us", Some(9.0)), ("a", Some(1.0)));
        for runs in [&[ours][..], &[ours, peer, ("us", None)], &[ours, peer, ("b", None)]] {
            assert_eq!(compare(Target::AtLeast(1.0), runs).2, None);
        }
    }
}
