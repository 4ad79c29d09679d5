//! Writes JSON lines from a thread of its own, so that a reader who stalls blocks neither heartbeats nor Ctrl-C.

use crate::service::Stop;
use tokio::sync::{mpsc, oneshot};

const QUEUE: usize = 1024;

type Job = (Vec<u8>, oneshot::Sender<()>);

#[derive(Clone)]
pub struct Printer(mpsc::Sender<Job>);

impl Printer {
    /// A failed write ends the command through `stop`. The thread ends with the last clone, or with the process if it
    /// is still blocked.
    pub fn start(stop: Stop) -> Self {
        let (sender, mut receiver) = mpsc::channel::<Job>(QUEUE);
        std::thread::spawn(move || {
            let mut jobs = Vec::new();
            while receiver.blocking_recv_many(&mut jobs, QUEUE) > 0 {
                let (parts, waiting): (Vec<_>, Vec<_>) = jobs.drain(..).unzip();
                let written = match &parts[..] {
                    [lines] => super::write_json(lines),
                    parts => super::write_json(&parts.concat()),
                };
                if let Err(error) = written {
                    return stop.request_with_error(error);
                }
                for done in waiting {
                    let _ = done.send(());
                }
            }
        });
        Self(sender)
    }

    /// Succeeds once the lines are flushed.
    pub async fn print(&self, lines: Vec<u8>) -> Result<(), super::Closed> {
        let (done, flushed) = oneshot::channel();
        self.0.send((lines, done)).await.map_err(|_| super::Closed)?;
        flushed.await.map_err(|_| super::Closed)
    }
}
