//! `sendoff dlq`.

mod errors;
mod letter;
mod selection;
mod source;

use crate::{
    output::{self, Table, stderr, text},
    session::Session,
};
use anyhow::{Context, Result, bail, ensure};
use letter::Letter;
use selection::Selection;
use sendoff::{FailureFilter, FailureState};
use source::{DeadLetterAction, Source};

#[derive(clap::Args)]
pub struct Args {
    /// Work on this bus's dead letters instead of the store's: redis://HOST:PORT
    #[arg(long, global = true, value_name = "URL", display_order = 99)]
    bus: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List dead letters, oldest first
    List {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        states: States,
        /// Stop after this many
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Group dead letters by subscriber and cause, largest group first
    Errors {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        states: States,
    },
    /// Show one dead letter, with its whole error and its event
    Show {
        /// Its id, from `sendoff dlq list`
        id: String,
    },
    /// Deliver dead letters again, with a fresh budget of attempts
    Replay(Change),
    /// Close dead letters without delivering them, and release the events behind them
    Resolve {
        #[command(flatten)]
        change: Change,
        /// Who decided
        #[arg(long, value_name = "NAME", env = "USER", default_value = "sendoff")]
        by: String,
    },
}

#[derive(clap::Args)]
struct States {
    /// Take deliveries in these states instead, separated by commas. `delivered` and `discarded` are the kinds of `resolved`
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = ["dead", "retrying", "held", "delayed", "resolved", "delivered", "discarded", "all"])]
    state: Vec<String>,
}

impl States {
    async fn open_source(&self, session: &mut Session, bus: Option<&str>, selection: &Selection) -> Result<Source> {
        let mut filter = selection.filter()?;
        let has_name = |name: &str| self.state.iter().any(|given| given == name);
        if !self.state.is_empty() {
            filter.states =
                FailureState::ALL.into_iter().filter(|state| has_name("all") || has_name(state.as_str())).collect();
        }
        let (has_delivered, has_discarded) = (has_name("delivered"), has_name("discarded"));
        if (has_delivered || has_discarded) && !filter.states.contains(&FailureState::Resolved) {
            filter.is_delivered = (has_delivered != has_discarded).then_some(has_delivered);
            let is_alone = filter.is_delivered.is_none() || filter.states.is_empty();
            ensure!(is_alone, "--state `delivered` or `discarded` cannot be combined with another state");
            filter.states.push(FailureState::Resolved);
        }
        ensure!(
            bus.is_none() || filter.states.contains(&FailureState::Dead),
            "a bus keeps only dead letters; leave out --state"
        );
        Source::select(session, bus, filter, selection).await
    }
}

#[derive(clap::Args)]
struct Change {
    #[command(flatten)]
    selection: Selection,
    /// Change every dead letter, when there is no id or filter
    #[arg(long)]
    all: bool,
    /// Count what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let (bus, json) = (self.bus.as_deref(), session.json);
        match self.command {
            Command::List { selection, states, limit } => {
                list(states.open_source(session, bus, &selection).await?, limit, json).await
            }
            Command::Errors { selection, states } => {
                let source = states.open_source(session, bus, &selection).await?;
                let groups = source.group_errors().await?;
                if groups.is_empty() {
                    source.note_unknown_subscriber().await?;
                }
                errors::print_groups(&groups, json)
            }
            Command::Show { id } => {
                let source = Source::open(session, bus, FailureFilter::any_state(), std::slice::from_ref(&id)).await?;
                let mut letter = (source.page(None, 1).await?.pop())
                    .with_context(|| format!("there is no dead letter {id}; `sendoff dlq list` shows them"))?;
                source.describe_queue(&mut letter).await?;
                if json { output::json(&letter) } else { letter.print() }
            }
            Command::Replay(change) => change.run(session, bus, &DeadLetterAction::Replay).await,
            Command::Resolve { change, by } => change.run(session, bus, &DeadLetterAction::Resolve { by }).await,
        }
    }
}

async fn list(source: Source, limit: Option<usize>, json: bool) -> Result<()> {
    let mut table = Table::new(Letter::HEADINGS);
    let (mut last, mut left) = (None, limit.unwrap_or(usize::MAX));
    loop {
        let mut page = source.page(last.as_ref(), left).await?;
        if page.is_empty() {
            if last.is_none() && !json {
                stderr::note("nothing matches");
                source.note_unknown_subscriber().await?;
            }
            return Ok(());
        }
        if json {
            output::json_lines(&page)?
        } else {
            table.print(page.iter().map(Letter::row))?
        }
        (left, last) = (left - page.len(), page.pop());
    }
}

impl Change {
    async fn run(self, session: &mut Session, bus: Option<&str>, action: &DeadLetterAction) -> Result<()> {
        let (verb, done) =
            if *action == DeadLetterAction::Replay { ("replay", "replayed") } else { ("resolve", "resolved") };
        let (filter, ids) = (self.selection.filter()?, &self.selection.ids);
        ensure!(
            self.all || !ids.is_empty() || self.selection.cause.is_some() || filter != FailureFilter::default(),
            "say which dead letters to {verb}: ids, a filter such as --subscriber or --error, or --all"
        );
        let source = Source::select(session, bus, filter, &self.selection).await?;
        if let missing @ [_, ..] = &source.list_missing_ids().await?[..] {
            bail!(
                "nothing was {done}: no open dead letter matches the id {}; see `sendoff dlq list --state all`",
                text::truncate_chars(&missing.join(", "), 200)
            );
        }
        let (count, refused) =
            if self.dry_run { (source.count().await?, 0) } else { source.apply_action(action).await? };
        if count == 0 {
            source.note_unknown_subscriber().await?;
        }
        let letters = text::count(count, "dead letter");
        let printed = match (session.json, self.dry_run) {
            (true, dry_run) => output::json(&serde_json::json!({ done: count, "dry_run": dry_run })),
            (false, true) => output::line(&format!("would {verb} {letters}")),
            (false, false) => output::line(&format!("{done} {letters}")),
        };
        ensure!(refused == 0, "{refused} more could not be {done}: the entry is malformed or its subscriber is gone");
        printed
    }
}
