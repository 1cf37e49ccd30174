//! `result.json`, and the records of earlier attempts.

use hpurun_core::record::{self, ATTEMPTS_FOLDER, RESULT_FILE, RunRecord, Status};
use hpurun_core::{Result, files};

use super::{EDIT_LOCK, MARKER_FILE, RunFolder};

impl RunFolder {
    /// The record of the last attempt before this one.
    pub fn earlier_record(&self) -> Option<RunRecord> {
        let kept = record::attempt_files(&self.path).into_iter().rev();
        let mut records =
            [self.path.join(RESULT_FILE)].into_iter().chain(kept).flat_map(|it| RunRecord::read(&it));
        records.find(|record| record.attempt < self.attempt)
    }

    /// Writes `result.json`, with what this attempt's other heads have written. Says whether all have ended.
    pub fn write_record(&self, own: &RunRecord) -> Result<bool> {
        let _editing = files::lock(&self.path.join(EDIT_LOCK))?;
        let path = self.path.join(RESULT_FILE);
        let mut record = own.clone();
        match RunRecord::read(&path) {
            Ok(stored) if stored.attempt < own.attempt => {
                fs_err::create_dir_all(self.path.join(ATTEMPTS_FOLDER))?;
                let kept = record::attempt_file(&self.path, stored.attempt);
                files::write_as_private_as(&path, &kept, &fs_err::read(&path)?)?;
            }
            Ok(stored) if self.rank.is_some() => record = merge(stored, record, self.rank == Some(0)),
            Ok(_) => {}
            Err(_) if !path.exists() => {}
            // The script has put a file of its own there, and may still use it.
            Err(_) if own.status == Status::Unfinished => return Ok(false),
            Err(_) => {
                let aside = self.path.join(format!("result.attempt-{}.json", self.attempt));
                fs_err::rename(&path, &aside)?;
                tracing::warn!(
                    "{RESULT_FILE} is reserved for hpurun's record, so the script's file was renamed to {}",
                    aside.display()
                );
            }
        }
        let has_ended = |rank: &u32| record.ranks.binary_search_by_key(rank, |it| it.rank).is_ok();
        let all_ended = self.rank.is_none() || self.marker()?.joined.iter().all(has_ended);
        if record.status == Status::Succeeded && !all_ended {
            (record.status, record.exit_code) = (Status::Unfinished, None);
        }
        files::write_json(&path, &record)?;
        Ok(all_ended)
    }

    /// A resume that was refused is no attempt, so the folder goes back to the one before.
    pub fn withdraw(&self) -> Result<()> {
        let _editing = files::lock(&self.path.join(EDIT_LOCK))?;
        let path = self.path.join(RESULT_FILE);
        if RunRecord::read(&path).is_ok_and(|stored| stored.attempt == self.attempt) {
            match self.earlier_record() {
                Some(earlier) => fs_err::rename(record::attempt_file(&self.path, earlier.attempt), &path)?,
                None => fs_err::remove_file(&path)?,
            }
            let _ = std::fs::remove_dir(self.path.join(ATTEMPTS_FOLDER));
        }
        // Other heads of this launch may still be on their way.
        if self.rank.is_none() {
            let marker = super::Marker { attempt: self.attempt - 1, ..self.marker()? };
            files::write_json(&self.path.join(MARKER_FILE), &marker)?;
        }
        Ok(())
    }
}

/// Only the first head, which is rank 0's, hears of the training.
fn merge(stored: RunRecord, own: RunRecord, is_first: bool) -> RunRecord {
    let training = if is_first { own.training.clone() } else { stored.training.clone() };
    let progress = match (stored.progress.clone(), own.progress.clone()) {
        (Some(stored), Some(newer)) => Some(stored.merged(newer, own.world_size)),
        (stored, own) => own.or(stored),
    };
    let own_decides = match (&stored.failure, &own.failure) {
        _ if own.status != stored.status => own.status > stored.status,
        (Some(first), Some(second)) => second.precedes(first),
        (first, second) => first.is_none() && second.is_some(),
    };
    let (mut record, other) = if own_decides { (own, stored) } else { (stored, own) };
    (record.training, record.progress) = (training, progress);
    record.device = record.device.or(other.device);
    record.wall_seconds = record.wall_seconds.max(other.wall_seconds);
    record.ranks.extend(other.ranks);
    record.ranks.sort_by_key(|rank| rank.rank);
    record.ranks.dedup_by_key(|rank| rank.rank);
    add_new(&mut record.cards, other.cards);
    add_new(&mut record.findings, other.findings);
    record
}

fn add_new<T: PartialEq>(known: &mut Vec<T>, others: Vec<T>) {
    for other in others {
        if !known.contains(&other) {
            known.push(other);
        }
    }
}
