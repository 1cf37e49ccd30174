//! Keeps `result.json` current while a run goes on, so that a run whose hpurun is killed still leaves a record.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use hpurun_core::record::RunRecord;

use crate::folder::RunFolder;

/// Writes on a thread of its own, so that a slow disk holds no signal up.
pub struct Recorder {
    records: mpsc::Sender<RunRecord>,
    writer: JoinHandle<()>,
}

impl Recorder {
    pub fn start(folder: Arc<RunFolder>) -> Self {
        let (records, waiting) = mpsc::channel();
        let writer = thread::spawn(move || {
            while let Ok(record) = waiting.recv() {
                // The next record is the next try, and a failure to write the last one is reported.
                let _ = folder.write_record(&waiting.try_iter().last().unwrap_or(record));
            }
        });
        Self { records, writer }
    }

    pub fn save(&self, record: RunRecord) {
        let _ = self.records.send(record);
    }

    /// Waits, so that no earlier record lands after the last.
    pub fn finish(self) {
        drop(self.records);
        let _ = self.writer.join();
    }
}
