//! Intel's `hl-smi`. The one query here is all that hpurun ever passes it: other flags reset cards.

use std::io;
use std::process::Command;
use std::time::Duration;

use crate::{Environment, command};

const QUERY: [&str; 4] =
    ["-Q", "module_id,name,memory.total,memory.used,utilization.aip", "-f", "csv,noheader,nounits"];
const TIME_LIMIT: Duration = Duration::from_secs(8);

/// One card at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// Its physical slot.
    pub module_id: u32,
    /// Such as "HL-225".
    pub name: String,
    pub total_mib: u64,
    pub used_mib: u64,
    /// From 0 to 100.
    pub utilization: f64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    Absent,
    /// It gave no answer within this time.
    Hung(Duration),
    /// It printed this in place of a table, whatever its exit code.
    Complained(String),
}

/// Reads every card that hl-smi can see, by module ID.
pub fn query() -> Result<Vec<Reading>, Trouble> {
    let logs = Environment::current().spare_log_folder().inspect(|logs| drop(std::fs::create_dir_all(logs)));
    let mut hl_smi = Command::new("hl-smi");
    hl_smi.args(QUERY).envs(logs.map(|logs| ("HABANA_LOGS", logs)));
    let answer = command::ask(&mut hl_smi, TIME_LIMIT).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Trouble::Absent,
        io::ErrorKind::TimedOut => Trouble::Hung(TIME_LIMIT),
        _ => Trouble::Complained(error.to_string()),
    })?;
    let mut readings: Vec<_> = answer.stdout.lines().filter_map(parse_row).collect();
    readings.sort_by_key(|reading| reading.module_id);
    if readings.is_empty() { Err(Trouble::Complained(answer.last_line().to_owned())) } else { Ok(readings) }
}

fn parse_row(row: &str) -> Option<Reading> {
    // Taking the first word drops a unit, should one be printed after all.
    let mut fields = row.split(',').map(|field| field.split_whitespace().next());
    Some(Reading {
        module_id: fields.next()??.parse().ok()?,
        name: fields.next()??.to_owned(),
        total_mib: fields.next()??.parse().ok()?,
        used_mib: fields.next()??.parse().ok()?,
        utilization: fields.next()??.parse::<u8>().ok()?.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_read_with_or_without_units() {
        let reading = Reading {
            module_id: 5,
            name: "HL-205".into(),
            total_mib: 32768,
            used_mib: 512,
            utilization: 7.0,
        };
        assert_eq!(parse_row("5, HL-205, 32768, 512, 7"), Some(reading.clone()));
        assert_eq!(parse_row("5, HL-205, 32768 MiB, 512 MiB, 7 %\r"), Some(reading));
    }

    #[test]
    fn messages_are_not_rows() {
        assert_eq!(parse_row("habanalabs driver is not loaded or no AIPs available, aborting..."), None);
        assert_eq!(parse_row("5, HL-205, N/A, N/A, N/A"), None);
        assert_eq!(parse_row(""), None);
    }
}
